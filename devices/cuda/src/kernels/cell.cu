// The elementwise part of a recurrent layer's time step, one element of the state a thread. The
// formula's functions come before this. Gates are in ONNX's order.

typedef Result T;
typedef Wide<T> W;

// A GRU that resets its state ahead of the last product takes two launches: `RESET`, then `GRU`.
enum Update { PLAIN, RESET, GRU, GRU_RESET_AFTER, LSTM, COUPLED_LSTM };

// An input that may be a scalar, which then has a step of 0.
template <class E> struct Spread {
  const E* data;
  i64 step;

  INLINE Wide<E> operator[](i64 at) const { return widen(data[at * step]); }
};

struct Activation {
  i64 kind;
  f64 alpha, beta;

  INLINE W operator()(W x) const {
    W a = alpha, b = beta;
    switch (kind) {
      case 0: return Sigmoid(x);
      case 1: return a * tanh(b * x);
      case 2: return x < 0 ? a * x : x;
      case 3: return x <= a ? 0 : x;
      case 4: return a * x + b;
      case 5: return clamp<W>(a * x + b, 0, 1);
      case 6: return x < 0 ? a * expm1(x) : x;
      case 7: return x / (1 + fabs(x));
      default: return Softplus(x);
    }
  }
};

struct Args {
  Fault fault;
  i64 batch, hidden, width, time;
  f64 clip;
  Activation activations[3];
  Spread<T> bias, peepholes;
  Spread<Length> lengths;
  // The products with the state, and with a GRU's state once it is reset.
  const T *recalled, *candidates;
  T *states, *memories;
  // This step's product with the input, and its output.
  const T* given;
  T* shown;
  i64 update, step;
};

KERNEL(256) {
  i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x, row = index / args.hidden,
      unit = index % args.hidden;
  if (row >= args.batch) return;
  i64 length = args.lengths[row];
  if (length < 0 || (length > args.time && args.lengths.step != 0))
    args.fault.report(TOO_LONG, length, args.time);

  auto at = [&](int gate) { return gate * args.hidden + unit; };
  auto given = [&](int gate) {
    return widen(args.given[row * args.width + at(gate)]) + args.bias[at(gate)];
  };
  auto bias = [&](int gate) { return args.bias[args.width + at(gate)]; };
  auto recalled = [&](int gate) {
    return widen(args.recalled[row * args.width + at(gate)]) + bias(gate);
  };
  auto open = [&](int which, W x) {
    return args.activations[which](clamp<W>(x, -args.clip, args.clip));
  };
  auto both = [&](int gate) { return given(gate) + recalled(gate); };

  W state = widen(args.states[index]);
  if (args.update == RESET) {
    args.shown[index] = narrow<T>(open(0, both(1)) * state);
    return;
  }
  if (args.step >= length) {
    args.shown[index] = narrow<T>(0);
    return;
  }
  if (args.update == PLAIN) {
    state = open(0, both(0));
  } else if (args.update == GRU || args.update == GRU_RESET_AFTER) {
    W update = open(0, both(0));
    W reset = args.update == GRU ? widen(args.candidates[index]) + bias(2)
                                 : open(0, both(1)) * recalled(2);
    state = (1 - update) * open(1, given(2) + reset) + update * state;
  } else {
    W memory = widen(args.memories[index]);
    auto gate = [&](int number) {
      W peephole = args.peepholes[at(number)];
      return open(0, both(number) + (peephole == 0 ? 0 : peephole * memory));
    };
    W input = gate(0), kept = args.update == COUPLED_LSTM ? 1 - input : gate(2);
    memory = kept * memory + input * open(1, both(3));
    state = gate(1) * args.activations[2](memory);
    args.memories[index] = narrow<T>(memory);
  }
  args.states[index] = args.shown[index] = narrow<T>(state);
}
