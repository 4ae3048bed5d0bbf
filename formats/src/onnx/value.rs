//! Files of one value: a tensor, a sequence or an optional.

use std::path::Path;

use prost::bytes::Bytes;
use stepwell_components::port::Form;
use stepwell_components::{Result, Value, error};

use super::{proto, tensor};
use crate::metered::decode;

/// Reads the contents of the `.pb` file at `path`, which does not tell its own form.
pub(crate) fn read_value(bytes: Bytes, path: &Path, form: Form) -> Result<Value> {
    let malformed = |error| error!(Format, "not {form} of ONNX: {error}");
    let one = |message: &proto::Tensor| tensor::read(message, Some(path));
    let sequence = |list: &proto::Sequence| {
        list.tensors.iter().map(one).collect::<Result<_>>().map(Value::Sequence)
    };
    match form {
        Form::Tensor | Form::Part => one(&decode(bytes)?.map_err(malformed)?).map(Value::Tensor),
        Form::Sequence => sequence(&decode(bytes)?.map_err(malformed)?),
        Form::OptionalTensor | Form::OptionalSequence => {
            match decode(bytes)?.map_err(malformed)? {
                proto::Optional { tensor: Some(message), .. } => one(&message).map(Value::Tensor),
                proto::Optional { sequence: Some(list), .. } => sequence(&list),
                _ => Ok(Value::Absent),
            }
        }
    }
}
