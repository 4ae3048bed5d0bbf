"""The package on a GPU, beside PyTorch. Without both, these are skipped."""

import numpy as np
import pytest
import samples
import stepwell
from samples import TINY

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

FEED = {name: np.concatenate([row, row / 2, -row]) for name, row in samples.FEED.items()}


@pytest.mark.parametrize("stream", [None, "default", "side"])
def test_tensors_are_read_and_written_where_they_lie(stream):
    model, side = stepwell.load(TINY), torch.cuda.Stream()
    expected = model.session().run(FEED)
    handle = {None: None, "default": 0, "side": side.cuda_stream}[stream]
    session = model.session(device="cuda", stream=handle)
    with torch.cuda.stream(side if stream == "side" else None):
        for _ in range(4):
            # The step must wait for this slow work, which makes a strided input.
            features = torch.from_numpy(FEED["features"].T.copy()).cuda().T
            features = (
                features
                + (
                    torch.randn(4096, 4096, device="cuda").square()
                    @ torch.zeros(4096, device="cuda")
                ).sum()
            )
            state = torch.empty(3, 8, device="cuda")
            outputs = session.run_on_device(FEED | {"features": features}, {"next_state": state})
            assert outputs["next_state"] == (3, 8)
            np.testing.assert_allclose(state.cpu(), expected["next_state"], atol=1e-6)
            np.testing.assert_allclose(
                outputs["probabilities"], expected["probabilities"], atol=1e-6
            )


def test_a_tensor_in_the_wrong_place_is_named():
    model, state = stepwell.load(TINY), torch.zeros(3, 8)
    with pytest.raises(stepwell.InvalidArgument, match=r"input 'state': it is not on .* cpu:0"):
        model.session().run_on_device(FEED | {"state": state.cuda()}, {})
    with pytest.raises(
        stepwell.InvalidArgument, match=r"output 'next_state': it is not on .* cuda:0"
    ):
        model.session(device="cuda").run_on_device(FEED, {"next_state": state})


def test_the_stand_in_takes_the_cuda_provider():
    session = stepwell.InferenceSession(TINY, providers=stepwell.get_available_providers())
    assert session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    for actual, expected in zip(
        session.run(None, FEED), stepwell.InferenceSession(TINY).run(None, FEED), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
