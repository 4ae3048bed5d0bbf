//! Matrix products on cuBLASLt.
//!
//! Its matrices are column-major, so it is asked for the transposed product, `B' x A'`.

use std::sync::Arc;

use ahash::AHashMap;
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtMatmulDescAttributes_t as Described,
    cublasLtMatmulPreferenceAttributes_t as Preferred, cublasLtMatrixLayoutAttribute_t as Laid,
    cudaDataType as Data,
};
use stepwell_components::{DType, Result, ensure, error};

use super::{Pointers, cached, on_device, scales};
use crate::Precision;
use crate::driver::{Context, Owned, Status, Stream};

/// No algorithm gains from operands that are aligned to more bytes.
const USEFUL_ALIGNMENT: u32 = 16;

impl Status for sys::cublasStatus_t {
    fn check(self) -> Result {
        self.result().map_err(|_| error!(Device, "cuBLASLt reports {self:?}"))
    }
}

/// How the matrices of one operand lie, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    /// Whether its columns are contiguous, as opposed to its rows.
    pub is_transposed: bool,
    /// The distance between two of those.
    pub leading: usize,
    /// The distance between two matrices.
    pub next: usize,
}

/// Products with a dense result.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub dtype: DType,
    pub precision: Precision,
    pub count: usize,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub operands: [Operand; 2],
}

impl Product {
    /// The bytes of workspace that each gets.
    pub(crate) const WORKSPACE: usize = 4 << 20;
}

pub(super) struct Prepared {
    description: Owned<sys::cublasLtMatmulDesc_t>,
    /// Of our right operand, our left one and the result.
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

pub(super) struct Blas {
    /// By shape and alignment.
    prepared: AHashMap<(Arc<Product>, u32), Prepared>,
    handle: Owned<sys::cublasLtHandle_t>,
}

impl Blas {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: loading the library has no precondition, and the two calls are a pair.
        let handle = unsafe {
            ensure!(
                sys::is_culib_present(),
                Device,
                "cuBLASLt (libcublasLt.so.13, in the wheel nvidia-cublas) is not on the library path"
            );
            Owned::new(context, |to| sys::cublasLtCreate(to), sys::cublasLtDestroy)?
        };
        Ok(Self { prepared: AHashMap::new(), handle })
    }

    pub(super) fn prepare(
        &mut self,
        product: &Arc<Product>,
        pointers: Pointers,
    ) -> Result<&Prepared> {
        let steps = product.operands.iter().map(|operand| operand.next);
        let steps = steps.chain([product.rows * product.columns]).filter(|_| product.count > 1);
        let bits = steps.map(|step| (step * product.dtype.size()) as u64).chain(pointers);
        let alignment =
            1 << bits.fold(u64::from(USEFUL_ALIGNMENT), |all, bits| all | bits).trailing_zeros();
        let choose = || choose(&self.handle, product, alignment);
        cached(&mut self.prepared, (Arc::clone(product), alignment), choose)
    }

    pub(super) fn run(
        &mut self,
        product: &Arc<Product>,
        pointers: Pointers,
        stream: &Stream,
    ) -> Result {
        let (handle, [one, zero]) = (self.handle.raw, scales(product.dtype));
        let Prepared { description, layouts, algorithm } = self.prepare(product, pointers)?;
        let ([a, b, result, workspace], [first, second, last]) = (pointers.map(on_device), layouts);
        // SAFETY: the layouts describe the operands, whose sizes have been checked.
        unsafe {
            sys::cublasLtMatmul(
                handle,
                description.raw,
                one,
                b,
                first.raw,
                a,
                second.raw,
                zero,
                result,
                last.raw,
                result,
                last.raw,
                algorithm,
                workspace,
                Product::WORKSPACE,
                stream.raw().cast(),
            )
        }
        .check()
    }
}

/// Calls one of the functions that set an attribute.
///
/// # Safety
/// `value` must have the attribute's type.
unsafe fn set<H: Copy, A, V>(
    setter: unsafe fn(H, A, *const std::ffi::c_void, usize) -> sys::cublasStatus_t,
    (handle, attribute): (&Owned<H>, A),
    value: V,
) -> Result {
    // SAFETY: the handle is live, and the value has the size that is given.
    unsafe { setter(handle.raw, attribute, (&raw const value).cast(), size_of::<V>()).check() }
}

fn layout(
    context: &Arc<Context>,
    (data, count): (Data, usize),
    [rows, columns]: [usize; 2],
    operand: Operand,
) -> Result<Owned<sys::cublasLtMatrixLayout_t>> {
    let [inner, outer] = if operand.is_transposed { [rows, columns] } else { [columns, rows] };
    let (inner, outer, leading) = (inner as u64, outer as u64, operand.leading as i64);
    // SAFETY: the two calls are a pair, and the values have the types that the header gives.
    unsafe {
        let create = |to| sys::cublasLtMatrixLayoutCreate(to, data, inner, outer, leading);
        let layout = Owned::new(context, create, sys::cublasLtMatrixLayoutDestroy)?;
        let setter = sys::cublasLtMatrixLayoutSetAttribute;
        set(setter, (&layout, Laid::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT), count as i32)?;
        set(
            setter,
            (&layout, Laid::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
            operand.next as i64,
        )?;
        Ok(layout)
    }
}

fn choose(
    handle: &Owned<sys::cublasLtHandle_t>,
    product: &Product,
    alignment: u32,
) -> Result<Prepared> {
    let (context, &Product { count, rows, depth, columns, operands: [a, b], .. }) =
        (&handle.context, product);
    let (data, compute) = match (product.dtype, product.precision) {
        (DType::F64, _) => (Data::CUDA_R_64F, Compute::CUBLAS_COMPUTE_64F),
        (DType::F16, _) => (Data::CUDA_R_16F, Compute::CUBLAS_COMPUTE_32F),
        (DType::BF16, _) => (Data::CUDA_R_16BF, Compute::CUBLAS_COMPUTE_32F),
        (_, Precision::Full) => (Data::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F),
        (_, Precision::Tf32) => (Data::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F_FAST_TF32),
    };
    let scale = if product.dtype == DType::F64 { data } else { Data::CUDA_R_32F };
    let result = Operand { is_transposed: false, leading: columns, next: rows * columns };
    let layouts = [
        layout(context, (data, count), [depth, columns], b)?,
        layout(context, (data, count), [rows, depth], a)?,
        layout(context, (data, count), [rows, columns], result)?,
    ];
    // SAFETY: each constructor has its destructor, the values have the types that the header gives,
    // and the heuristic writes as many results as it counts.
    unsafe {
        let create = |to| sys::cublasLtMatmulDescCreate(to, compute, scale);
        let description = Owned::new(context, create, sys::cublasLtMatmulDescDestroy)?;
        let sides =
            [Described::CUBLASLT_MATMUL_DESC_TRANSA, Described::CUBLASLT_MATMUL_DESC_TRANSB];
        for (side, operand) in sides.into_iter().zip([b, a]) {
            let operation = i32::from(operand.is_transposed);
            set(sys::cublasLtMatmulDescSetAttribute, (&description, side), operation)?;
        }

        let create = |to| sys::cublasLtMatmulPreferenceCreate(to);
        let wishes = &Owned::new(context, create, sys::cublasLtMatmulPreferenceDestroy)?;
        let setter = sys::cublasLtMatmulPreferenceSetAttribute;
        set(
            setter,
            (wishes, Preferred::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES),
            Product::WORKSPACE as u64,
        )?;
        // The other schemes round partial sums to the type of the result.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        for (wish, value) in [
            (Preferred::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme),
            (Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment),
            (Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment),
            (Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment),
            (Preferred::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment),
        ] {
            set(setter, (wishes, wish), value)?;
        }

        let [first, second, last] = layouts.each_ref().map(|layout| layout.raw);
        let (mut best, mut found) = (std::mem::MaybeUninit::uninit(), 0);
        sys::cublasLtMatmulAlgoGetHeuristic(
            handle.raw,
            description.raw,
            first,
            second,
            last,
            last,
            wishes.raw,
            1,
            best.as_mut_ptr(),
            &raw mut found,
        )
        .check()?;
        ensure!(found > 0, Unsupported, "cuBLASLt has no algorithm for {product:?}");
        Ok(Prepared { description, layouts, algorithm: best.assume_init().algo })
    }
}
