//! Convolutions on cuDNN.

use std::sync::Arc;

use ahash::AHashMap;
use cudarc::cudnn::sys::{
    self, cudnnConvolutionBwdDataAlgo_t as Backward, cudnnConvolutionFwdAlgo_t as Forward,
    cudnnDataType_t as Data, cudnnMathType_t as Math,
};
use stepwell_components::{DType, Dims, Result, dense_strides, ensure, error};

use super::{Pointers, cached, on_device, scales};
use crate::Precision;
use crate::driver::{Context, Owned, Status, Stream, output};

impl Status for sys::cudnnStatus_t {
    fn check(self) -> Result {
        self.result().map_err(|_| error!(Device, "cuDNN reports {self:?}"))
    }
}

/// A convolution of dense tensors with two or three spatial axes, and under 2^31 elements.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub dtype: DType,
    pub precision: Precision,
    /// Whether the image is made from the responses, as opposed to those from it.
    pub is_transposed: bool,
    pub image: Dims,
    pub filters: Dims,
    pub responses: Dims,
    /// At both ends of each spatial axis.
    pub pads: Dims,
    pub strides: Dims,
    pub dilations: Dims,
    pub groups: usize,
    /// The bytes of its workspace.
    pub workspace: usize,
}

#[derive(Clone, Copy)]
enum Algorithm {
    Forward(Forward),
    Backward(Backward),
}

struct Descriptors {
    image: Owned<sys::cudnnTensorDescriptor_t>,
    filters: Owned<sys::cudnnFilterDescriptor_t>,
    responses: Owned<sys::cudnnTensorDescriptor_t>,
    window: Owned<sys::cudnnConvolutionDescriptor_t>,
}

pub(super) struct Prepared(Descriptors, Algorithm);

pub(super) struct Dnn {
    prepared: AHashMap<Arc<Convolution>, Prepared>,
    /// One for each lane, since a handle has scratch memory of its own.
    handles: Vec<Owned<sys::cudnnHandle_t>>,
}

fn open(context: &Arc<Context>) -> Result<Owned<sys::cudnnHandle_t>> {
    // SAFETY: the two calls are a pair.
    unsafe { Owned::new(context, |to| sys::cudnnCreate(to), sys::cudnnDestroy) }
}

impl Dnn {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        ensure!(
            // SAFETY: loading the library has no precondition.
            unsafe { sys::is_culib_present() },
            Device,
            "cuDNN (libcudnn.so.9, in the wheel nvidia-cudnn-cu13) is not on the library path"
        );
        Ok(Self { prepared: AHashMap::new(), handles: vec![open(context)?] })
    }

    pub(super) fn prepare(&mut self, convolution: &Arc<Convolution>) -> Result<&Prepared> {
        cached(&mut self.prepared, Arc::clone(convolution), || {
            let descriptors = describe(&self.handles[0].context, convolution)?;
            let algorithm = choose(self.handles[0].raw, &descriptors, convolution)?;
            Ok(Prepared(descriptors, algorithm))
        })
    }

    pub(super) fn run(
        &mut self,
        convolution: &Arc<Convolution>,
        pointers: Pointers,
        stream: &Stream,
        lane: usize,
    ) -> Result {
        while self.handles.len() <= lane {
            self.handles.push(open(&self.handles[0].context)?);
        }
        let (handle, [one, zero]) = (self.handles[lane].raw, scales(convolution.dtype));
        let Prepared(Descriptors { image, filters, responses, window }, algorithm) =
            self.prepare(convolution)?;
        let ([input, weights, result, scratch], bytes) =
            (pointers.map(on_device), convolution.workspace);
        // SAFETY: the descriptors describe the operands, whose sizes have been checked.
        unsafe {
            sys::cudnnSetStream(handle, stream.raw().cast()).check()?;
            match *algorithm {
                Algorithm::Forward(algorithm) => sys::cudnnConvolutionForward(
                    handle,
                    one,
                    image.raw,
                    input,
                    filters.raw,
                    weights,
                    window.raw,
                    algorithm,
                    scratch,
                    bytes,
                    zero,
                    responses.raw,
                    result,
                ),
                Algorithm::Backward(algorithm) => sys::cudnnConvolutionBackwardData(
                    handle,
                    one,
                    filters.raw,
                    weights,
                    responses.raw,
                    input,
                    window.raw,
                    algorithm,
                    scratch,
                    bytes,
                    zero,
                    image.raw,
                    result,
                ),
            }
            .check()
        }
    }
}

fn integers(numbers: &[usize]) -> Vec<i32> {
    numbers.iter().map(|&number| number as i32).collect()
}

fn describe(context: &Arc<Context>, convolution: &Convolution) -> Result<Descriptors> {
    let (data, math) = match (convolution.dtype, convolution.precision) {
        (DType::F64, _) => (Data::CUDNN_DATA_DOUBLE, Math::CUDNN_DEFAULT_MATH),
        (DType::F16, _) => (Data::CUDNN_DATA_HALF, Math::CUDNN_TENSOR_OP_MATH),
        (DType::BF16, _) => (Data::CUDNN_DATA_BFLOAT16, Math::CUDNN_TENSOR_OP_MATH),
        (_, Precision::Full) => (Data::CUDNN_DATA_FLOAT, Math::CUDNN_FMA_MATH),
        (_, Precision::Tf32) => (Data::CUDNN_DATA_FLOAT, Math::CUDNN_DEFAULT_MATH),
    };
    let sums = if convolution.dtype == DType::F64 { data } else { Data::CUDNN_DATA_FLOAT };
    let Convolution { image, filters, responses, pads, strides, dilations, groups, .. } =
        convolution;
    let (rank, [sizes, pads, strides, dilations]) =
        (image.len() as i32, [filters, pads, strides, dilations].map(|list| integers(list)));
    // SAFETY: each constructor has its destructor, and each list has the length that is given.
    unsafe {
        let tensor = |shape: &[usize]| {
            let create = |to| sys::cudnnCreateTensorDescriptor(to);
            let tensor = Owned::new(context, create, sys::cudnnDestroyTensorDescriptor)?;
            let (sizes, strides) = (integers(shape), integers(&dense_strides(shape)));
            sys::cudnnSetTensorNdDescriptor(
                tensor.raw,
                data,
                rank,
                sizes.as_ptr(),
                strides.as_ptr(),
            )
            .check()
            .map(|()| tensor)
        };
        let create = |to| sys::cudnnCreateFilterDescriptor(to);
        let filters = Owned::new(context, create, sys::cudnnDestroyFilterDescriptor)?;
        let format = sys::cudnnTensorFormat_t::CUDNN_TENSOR_NCHW;
        sys::cudnnSetFilterNdDescriptor(filters.raw, data, format, rank, sizes.as_ptr()).check()?;

        let create = |to| sys::cudnnCreateConvolutionDescriptor(to);
        let window = Owned::new(context, create, sys::cudnnDestroyConvolutionDescriptor)?;
        let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        let [pads, strides, dilations] = [&pads, &strides, &dilations].map(|list| list.as_ptr());
        sys::cudnnSetConvolutionNdDescriptor(
            window.raw,
            rank - 2,
            pads,
            strides,
            dilations,
            mode,
            sums,
        )
        .check()?;
        sys::cudnnSetConvolutionGroupCount(window.raw, *groups as i32).check()?;
        sys::cudnnSetConvolutionMathType(window.raw, math).check()?;
        Ok(Descriptors { image: tensor(image)?, filters, responses: tensor(responses)?, window })
    }
}

/// The first algorithm that is supported and fits the workspace. Those through Fourier's or
/// Winograd's transforms are left out, since they spread a NaN or an infinity over a whole tile. So
/// is the transposed one that adds in any order, unless it is the only one.
fn choose(
    handle: sys::cudnnHandle_t,
    descriptors: &Descriptors,
    convolution: &Convolution,
) -> Result<Algorithm> {
    let Descriptors { image, filters, responses, window } = descriptors;
    let (image, filters, responses, window) = (image.raw, filters.raw, responses.raw, window.raw);
    let candidates = match convolution.is_transposed {
        false => [
            Forward::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
            Forward::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
        ]
        .map(Algorithm::Forward),
        true => [
            Backward::CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
            Backward::CUDNN_CONVOLUTION_BWD_DATA_ALGO_0,
        ]
        .map(Algorithm::Backward),
    };
    let fits = |algorithm: &Algorithm| {
        // SAFETY: the descriptors are live, and the calls only write their result.
        let bytes = unsafe {
            output(|to| match *algorithm {
                Algorithm::Forward(it) => sys::cudnnGetConvolutionForwardWorkspaceSize(
                    handle, image, filters, window, responses, it, to,
                ),
                Algorithm::Backward(it) => sys::cudnnGetConvolutionBackwardDataWorkspaceSize(
                    handle, filters, responses, window, image, it, to,
                ),
            })
        };
        bytes.is_ok_and(|bytes| bytes <= convolution.workspace)
    };
    let found = candidates.into_iter().find(fits);
    found.ok_or_else(|| error!(Unsupported, "cuDNN has no algorithm for {convolution:?}"))
}
