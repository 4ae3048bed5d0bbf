"""Stepwell's exceptions, under ONNX Runtime's names."""

import stepwell

Fail = RuntimeException = EPFail = stepwell.Error
InvalidArgument = stepwell.InvalidArgument
InvalidGraph = InvalidProtobuf = stepwell.FormatError
NoSuchFile = stepwell.FileError
NotImplemented = stepwell.Unsupported
