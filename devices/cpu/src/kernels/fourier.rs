//! Fourier transforms of any length, computed in `f64`, and the frames that STFT takes them of.

use num_complex::Complex64;
use num_traits::AsPrimitive;
use rustfft::{FftDirection, FftPlanner};
use stepwell_components::kernel::{KernelMod, Resize};
use stepwell_components::{DType, Dims, Layout, Result, bail, elements};
use stepwell_graph::Backend;
use stepwell_graph::kernels::show;
use stepwell_graph::ops::{Dft, Frames};

use crate::elementwise::scalar::Number;
use crate::parts::for_each_part;

pub(super) fn register(backend: &mut Backend) {
    backend.add_kernel(|_: &Frames, _| Ok(KernelMod::from_fn(frames))).add_kernel(
        |&op: &Dft, request| match request.dtypes[0] {
            DType::F32 => Ok(KernelMod::from_fn(move |resize| transform::<f32>(resize, op))),
            DType::F64 => Ok(KernelMod::from_fn(move |resize| transform::<f64>(resize, op))),
            dtype => bail!(Unsupported, "the CPU runs it on f32 and f64 only, not on {dtype}"),
        },
    );
}

fn frames(resize: &mut Resize<'_>) -> Result {
    let (from, step) = (resize.input(0).strides(), resize.input(1).integer()? as usize);
    // A step so large that this saturates leaves one frame.
    show(
        resize,
        &[from[0], from[1].saturating_mul(step), from[1], from.get(2).map_or(1, |&part| part)],
        0,
    )
}

fn transform<T: Number>(resize: &mut Resize<'_>, op: Dft) -> Result {
    let (input, shape) = (resize.input(0).shape, resize.output(0).shape);
    if shape.contains(&0) {
        return Ok(());
    }
    let ((axis, length), last) = (op.resolve(resize.inputs())?, shape.len() - 1);
    let order: Dims = (0..last).filter(|&other| other != axis).chain([axis, last]).collect();
    resize.require(0, Layout::packed(input, &order));
    resize.set_layout(0, Layout::packed(shape, &order));

    let direction = if op.inverse { FftDirection::Inverse } else { FftDirection::Forward };
    let fft = FftPlanner::<f64>::new().plan_fft(length, direction);
    let scale = if op.inverse { (length as f64).recip() } else { 1.0 };
    let ([given, wanted], [parts_in, parts_out]) =
        ([input, shape].map(|shape| shape[axis] * shape[last]), [input[last], shape[last]]);
    let signals = elements(shape) / wanted;
    let blocks = resize.split(signals.saturating_mul(6 * length), signals);
    let (share, room) = (signals.div_ceil(blocks), length + fft.get_inplace_scratch_len());
    resize.workspace::<Complex64>(blocks * room)?;
    resize.launch(move |io| {
        let (output, workspace) = (io.output::<T>(), io.workspace::<Complex64>());
        let parts = output.chunks_mut(share * wanted).zip(workspace.chunks_mut(room)).enumerate();
        let input = io.input::<T>(0);
        for_each_part(io.stream(), parts, |(block, (results, workspace))| {
            let (buffer, scratch) = workspace.split_at_mut(length);
            for (signal, result) in (block * share..).zip(results.chunks_mut(wanted)) {
                load(&input[signal * given..][..given], parts_in, buffer);
                if op.inverse && op.one_sided {
                    (1..length.div_ceil(2))
                        .for_each(|bin| buffer[length - bin] = buffer[bin].conj());
                }
                fft.process_with_scratch(buffer, scratch);
                let values = bytemuck::cast_slice::<_, f64>(buffer).iter();
                let put = |(to, value): (&mut T, &f64)| *to = T::from_f64(value * scale);
                match parts_out {
                    1 => result.iter_mut().zip(values.step_by(2)).for_each(put),
                    _ => result.iter_mut().zip(values).for_each(put),
                }
            }
        });
        Ok(())
    })
}

/// Fills `buffer` with `signal`, cut short or padded with zeros.
fn load<T: AsPrimitive<f64>>(signal: &[T], parts: usize, buffer: &mut [Complex64]) {
    let (filled, padding) = buffer.split_at_mut(buffer.len().min(signal.len() / parts));
    if parts == 1 {
        filled.iter_mut().zip(signal).for_each(|(to, from)| *to = from.as_().into());
    } else {
        let filled = bytemuck::cast_slice_mut::<_, f64>(filled);
        filled.iter_mut().zip(signal).for_each(|(to, from)| *to = from.as_());
    }
    padding.fill(Complex64::ZERO);
}
