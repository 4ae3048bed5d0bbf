// cuBLASLt's product and cuDNN's convolutions, as plain loops.

#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "emulator.h"

namespace {

enum Type { F32, F64, F16, BF16 };

double load(Type type, const void* data, int64_t at) {
  if (type == BF16) return std::bit_cast<float>(uint32_t(((const uint16_t*)data)[at]) << 16);
  if (type == F16) return ((const _Float16*)data)[at];
  return type == F32 ? ((const float*)data)[at] : ((const double*)data)[at];
}

void store(Type type, void* data, int64_t at, double value) {
  uint32_t bits = std::bit_cast<uint32_t>(float(value));
  if (type == BF16) ((uint16_t*)data)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (type == F16) ((_Float16*)data)[at] = value;
  if (type == F32) ((float*)data)[at] = value;
  if (type == F64) ((double*)data)[at] = value;
}

// Stands for every kind of handle and descriptor.
struct Object {
  Type type;
  // A matrix has its rows, columns and leading dimension. Images and filters have five axes.
  std::array<int64_t, 5> sizes;
  std::array<int64_t, 16> attributes;
  std::array<int, 3> pads, strides, dilations;
  int groups;
  Stream* stream;
};

template <class T, size_t N>
void fill_end(std::array<T, N>& all, T otherwise, const int* given, int count) {
  all.fill(otherwise);
  std::copy(given, given + count, all.end() - count);
}

int describe(Object* object, int type, int rank, const int* sizes) {
  object->type = type == 9 ? BF16 : Type(type);
  fill_end<int64_t>(object->sizes, 1, sizes + 2, rank - 2);
  object->sizes[0] = sizes[0], object->sizes[1] = sizes[1];
  return rank == 4 || rank == 5 ? 0 : 2000;
}

int64_t volume(const Object& object) { return object.sizes[2] * object.sizes[3] * object.sizes[4]; }

// Makes `result` from `input`. The image is the input, unless the convolution `is_transposed`.
int convolve(Object* handle, bool is_transposed, Object image, Object filters, Object responses,
             Object window, const void* input, const void* weights, void* result) {
  for (int axis = 0; axis < 3; axis++) {
    int64_t span = (filters.sizes[2 + axis] - 1) * window.dilations[axis] + 1;
    if ((image.sizes[2 + axis] + 2 * window.pads[axis] - span) / window.strides[axis] + 1 !=
        responses.sizes[2 + axis])
      return 2000;
  }
  return enqueue(handle->stream, [=] {
    const Object& made = is_transposed ? image : responses;
    std::vector<double> sums(made.sizes[0] * made.sizes[1] * volume(made));
    int64_t outputs = responses.sizes[1], depth = filters.sizes[1], taps = volume(filters);
    for (int64_t response = 0; response < responses.sizes[0] * outputs * volume(responses);
         response++) {
      int64_t plane = response / volume(responses), filter = plane % outputs;
      int64_t first = plane / outputs * image.sizes[1] + filter / (outputs / window.groups) * depth;
      for (int64_t tap = 0; tap < taps; tap++) {
        int64_t position = response, rest = tap, pixel = 0, pitch = 1;
        bool is_inside = true;
        for (int axis = 2; axis >= 0; axis--) {
          int64_t at = position % responses.sizes[2 + axis] * window.strides[axis] -
                       window.pads[axis] + rest % filters.sizes[2 + axis] * window.dilations[axis];
          is_inside &= at >= 0 && at < image.sizes[2 + axis];
          pixel += at * pitch, pitch *= image.sizes[2 + axis];
          position /= responses.sizes[2 + axis], rest /= filters.sizes[2 + axis];
        }
        for (int64_t channel = 0; channel < depth && is_inside; channel++) {
          int64_t element = (first + channel) * pitch + pixel;
          sums[is_transposed ? element : response] +=
              load(made.type, input, is_transposed ? response : element) *
              load(made.type, weights, (filter * depth + channel) * taps + tap);
        }
      }
    }
    for (size_t at = 0; at < sums.size(); at++) store(made.type, result, at, sums[at]);
  });
}

}  // namespace

#define PAIR(create, destroy)                                   \
  API create(Object** made) { return *made = new Object(), 0; } \
  API destroy(Object* object) { return delete object, 0; }
#define SETTER(name)                                                         \
  API name(Object* object, int attribute, const void* value, size_t bytes) { \
    return memcpy(&object->attributes.at(attribute), value, bytes), 0;       \
  }

PAIR(cublasLtCreate, cublasLtDestroy)
PAIR(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy)
PAIR(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy)
SETTER(cublasLtMatmulDescSetAttribute)
SETTER(cublasLtMatmulPreferenceSetAttribute)
SETTER(cublasLtMatrixLayoutSetAttribute)

API cublasLtMatrixLayoutDestroy(Object* layout) { return delete layout, 0; }
API cublasLtMatrixLayoutCreate(Object** made, int type, int64_t rows, int64_t columns,
                               int64_t leading) {
  (*made = new Object())->type = type == 14 ? BF16 : Type(type);
  return (*made)->sizes = {rows, columns, leading}, leading < rows ? 7 : 0;
}

API cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   char* result, int* found) {
  return memset(result, 0, 96), *found = 1, 0;
}

API cublasLtMatmul(void*, Object* how, void*, const void* a, Object* of_a, const void* b,
                   Object* of_b, void*, void*, void*, void* result, Object* of_result, void*, void*,
                   size_t, Stream* stream) {
  enum { TRANSPOSES_A = 3, TRANSPOSES_B, COUNT, NEXT };
  return enqueue(stream, [=, how = *how, of_a = *of_a, of_b = *of_b, of_result = *of_result] {
    bool flips_a = how.attributes[TRANSPOSES_A], flips_b = how.attributes[TRANSPOSES_B];
    for (int64_t matrix = 0; matrix < of_result.attributes[COUNT]; matrix++) {
      auto at = [&](const Object& layout, bool flips, int64_t row, int64_t column) {
        return matrix * layout.attributes[NEXT] +
               (flips ? column + row * layout.sizes[2] : row + column * layout.sizes[2]);
      };
      for (int64_t element = 0; element < of_result.sizes[0] * of_result.sizes[1]; element++) {
        int64_t row = element % of_result.sizes[0], column = element / of_result.sizes[0];
        double sum = 0;
        for (int64_t k = 0; k < of_a.sizes[!flips_a]; k++) {
          sum += load(of_a.type, a, at(of_a, flips_a, row, k)) *
                 load(of_b.type, b, at(of_b, flips_b, k, column));
        }
        store(of_result.type, result, at(of_result, false, row, column), sum);
      }
    }
  });
}

PAIR(cudnnCreate, cudnnDestroy)
PAIR(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor)
PAIR(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor)
PAIR(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor)

API cudnnSetStream(Object* handle, Stream* stream) { return handle->stream = stream, 0; }
API cudnnSetTensorNdDescriptor(Object* tensor, int type, int rank, const int* sizes) {
  return describe(tensor, type, rank, sizes);
}
API cudnnSetFilterNdDescriptor(Object* filters, int type, int, int rank, const int* sizes) {
  return describe(filters, type, rank, sizes);
}
API cudnnSetConvolutionGroupCount(Object* window, int groups) { return window->groups = groups, 0; }
API cudnnSetConvolutionMathType() { return 0; }
API cudnnGetConvolutionForwardWorkspaceSize(void*, void*, void*, void*, void*, int, size_t* bytes) {
  return *bytes = 0;
}
API cudnnGetConvolutionBackwardDataWorkspaceSize(void*, void*, void*, void*, void*, int,
                                                 size_t* bytes) {
  return *bytes = 0;
}

API cudnnSetConvolutionNdDescriptor(Object* window, int axes, const int* pads, const int* strides,
                                    const int* dilations) {
  fill_end(window->pads, 0, pads, axes), fill_end(window->strides, 1, strides, axes),
      fill_end(window->dilations, 1, dilations, axes);
  return 0;
}

API cudnnConvolutionForward(Object* handle, void*, Object* image, const void* input,
                            Object* filters, const void* weights, Object* window, int, void*,
                            size_t, void*, Object* responses, void* result) {
  return convolve(handle, false, *image, *filters, *responses, *window, input, weights, result);
}

API cudnnConvolutionBackwardData(Object* handle, void*, Object* filters, const void* weights,
                                 Object* responses, const void* input, Object* window, int, void*,
                                 size_t, void*, Object* image, void* result) {
  return convolve(handle, true, *image, *filters, *responses, *window, input, weights, result);
}
