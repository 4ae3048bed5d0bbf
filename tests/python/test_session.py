"""Arrays in and out, state, step loops, and stopping a step."""

import signal
import threading
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import stepwell
from samples import DOUBLE, ENDLESS, FEED, FOREVER, TINY, parsed

GRID = np.arange(24, dtype="f").reshape(4, 6)
UNALIGNED = np.frombuffer(b"\0" + GRID.tobytes(), "f", offset=1).reshape(4, 6)


@pytest.mark.parametrize(
    "x",
    [
        *(GRID, GRID.T, GRID[1::2, ::3], GRID[::-1], GRID[:0], GRID.astype(">f"), UNALIGNED),
        *(np.broadcast_to(GRID[0], (3, 6)), np.ma.masked_array(GRID).data, [[1, 2], [3, 4.5]]),
    ],
)
def test_any_array_gives_the_same_as_a_dense_one(x):
    y = stepwell.load(DOUBLE).session().run({"x": x})["y"]
    np.testing.assert_array_equal(y, 2 * np.array(x, "f"), strict=True)


def test_strided_and_read_only_arrays_are_not_copied():
    model = parsed("total (float[n, m] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }")
    session, x = stepwell.load(model).session(), np.ones((2000, 2000), "f").T[::2]
    x.flags.writeable = False
    tracemalloc.start()
    assert session.run({"x": x})["y"] == x.size
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 100


def test_results_are_the_callers_own():
    session = stepwell.load(DOUBLE).session()
    first = session.run({"x": GRID})["y"]
    session.run({"x": first})["y"][:] = 0
    del session
    np.testing.assert_array_equal(first, 2 * GRID)


@pytest.mark.parametrize("hold", [lambda y: y[...], memoryview, np.from_dlpack])
def test_a_result_that_is_held_indirectly_stays_as_it_was(hold):
    session = stepwell.load(DOUBLE).session()
    held = [hold(session.run({"x": GRID + step})["y"]) for step in range(20)]
    np.testing.assert_array_equal(held, [2 * (GRID + step) for step in range(20)])


def test_a_weak_reference_never_shows_a_later_result():
    session = stepwell.load(DOUBLE).session()
    first = weakref.ref(session.run({"x": GRID})["y"])
    assert all(session.run({"x": -GRID})["y"] is not first() for _ in range(20))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.setflags(write=False),
        lambda y: setattr(y, "shape", (6, 4)),
        lambda y: setattr(y, "dtype", "i4"),
        lambda y: setattr(y, "strides", (4, 16)),
    ],
)
def test_what_was_done_to_a_dropped_result_does_not_reach_the_next(change):
    session = stepwell.load(DOUBLE).session()
    for _ in range(20):
        y = session.run({"x": GRID})["y"]
        np.testing.assert_array_equal(y, 2 * GRID, strict=True)
        assert y.flags.carray
        change(y)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": GRID.astype("d")}, r"input 'x': expected f32 \[n, m\], got f64 \[4, 6\]"),
        ({"x": GRID[0]}, r"input 'x': expected f32 \[n, m\], got f32 \[6\]"),
        ({"x": [["a"]]}, "input 'x': arrays of <U1 are not supported"),
        ({"x": None}, "input 'x': arrays of object are not supported"),
        ({"z": GRID}, "no input 'z'; it has: x"),
        ({}, "input 'x' .* is missing"),
    ],
)
def test_a_wrong_input_is_named(feed, message):
    with pytest.raises(stepwell.InvalidArgument, match=message):
        stepwell.load(DOUBLE).session().run(feed)


def test_a_fraction_is_not_cut_to_fit_an_integer_input():
    with pytest.raises(stepwell.InvalidArgument, match=r"'trips': expected i64 \[\], got f64"):
        stepwell.load(ENDLESS).session().run({"trips": 2.5, "x": 1})


@pytest.mark.parametrize(
    ("onnx_name", "dtype"),
    [
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8e5m2", ml_dtypes.float8_e5m2),
        ("int4", ml_dtypes.int4),
    ],
)
def test_small_types_are_ml_dtypes(onnx_name, dtype):
    graph = f"""both ({onnx_name}[3] x) => (float[3] wide, {onnx_name}[3] same) {{
        wide = Cast <to = 1> (x)
        same = CastLike(wide, x)
    }}"""
    x = np.array([-3, 0, 2]).astype(dtype)
    outputs = stepwell.load(parsed(graph)).session().run({"x": x})
    assert outputs["wide"].tolist() == [-3, 0, 2]
    assert (outputs["same"].dtype, outputs["same"].tobytes()) == (x.dtype, x.tobytes())


def test_sequences_are_lists_and_an_absent_optional_is_none():
    graph = """grow (seq(float[]) items, optional(float[]) maybe, float[n] x)
        => (seq(float[]) longer, bool is_given) {
        longer = SequenceInsert(items, x)
        is_given = OptionalHasElement(maybe)
    }"""
    session = stepwell.load(parsed(graph)).session()
    outputs = session.run({"items": [GRID[0], [1, 2]], "maybe": None, "x": [7]})
    assert [item.tolist() for item in outputs["longer"]] == [GRID[0].tolist(), [1, 2], [7]]
    assert not outputs["is_given"]
    assert session.run({"items": [], "maybe": [1], "x": [7]})["is_given"]


def carrying():
    session = stepwell.load(TINY).session()
    session.carry("next_state", "state")
    return session


def test_state_is_carried_saved_and_restored(tmp_path):
    session, plain, feed = carrying(), stepwell.load(TINY).session(), dict(FEED)
    session.pin("logits")
    for _ in range(3):
        feed["state"] = plain.run(feed)["next_state"]
        outputs = session.run({"features": FEED["features"]})
    assert list(outputs) == ["probabilities", "next_state", "logits"]
    session.save_state(tmp_path / "state")
    session.reset_state()
    assert session.state("state") is None
    session.restore_state(tmp_path / "state")
    np.testing.assert_array_equal(session.state("state"), feed["state"])


def test_the_step_loops_take_batches_or_answers():
    seen, session = [], stepwell.load(DOUBLE).session()
    batches = ({"x": [[number]]} for number in range(9))
    assert (
        session.run_steps(batches, lambda outputs: seen.append(outputs["y"].item()), count=3) == 3
    )
    assert (seen, next(batches)) == ([0, 2, 4], {"x": [[3]]})

    def respond(outputs):
        return {"x": outputs["y"]} if outputs["y"] < 1000 else None

    assert session.run_steps_with({"x": [[1]]}, respond) == 10


def test_an_exception_among_the_batches_is_the_cause():
    with pytest.raises(stepwell.Error) as caught:
        stepwell.load(DOUBLE).session().run_steps({"x": [[1 / number]]} for number in (1, 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_ctrl_c_stops_a_step_while_other_threads_run():
    session = stepwell.load(ENDLESS).session(timeout=60)
    # A shell ignores the signal for what it runs in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        session.run(FOREVER)
    assert session.run({"trips": 3, "x": 1})["y"] == -1


def test_a_step_is_cancelled_or_times_out():
    session = stepwell.load(ENDLESS).session()
    threading.Timer(0.05, session.cancel).start()
    with pytest.raises(stepwell.Cancelled):
        session.run(FOREVER)
    session.resume()
    assert session.run({"trips": 2, "x": 1})["y"] == 1
    with pytest.raises(stepwell.TimedOut):
        stepwell.load(ENDLESS).session(timeout=0.05).run(FOREVER)


def test_a_file_that_is_no_model_says_why(tmp_path):
    with pytest.raises(stepwell.FileError, match=r"absent\.onnx: No such file"):
        stepwell.load(tmp_path / "absent.onnx")
    with pytest.raises(stepwell.FormatError):
        stepwell.load(DOUBLE[:-9])
