//! Which inputs make each output along one axis, and with what weights.

use stepwell_components::{Result, ensure};

use crate::ops::{AxisScale, Coordinates, Interpolation, Neighbour, Resample};

/// The most entries in the table of one axis.
const MOST_TAPS: usize = 1 << 26;

/// The table of one axis of a [`Resample`].
pub struct Taps {
    /// The taps of each output.
    pub count: usize,
    /// The input of each tap: the first taps of all outputs, then the second, and so on.
    pub sources: Vec<u32>,
    /// The weight of each, or none if the input is copied.
    pub weights: Vec<f32>,
    /// The outputs that lie outside a cropped input.
    pub outside: Vec<usize>,
}

impl Taps {
    /// Neither size of `axis` is 0.
    pub fn new(op: &Resample, axis: &AxisScale) -> Result<Self> {
        let stretch = if op.antialias { axis.scale.min(1.0) } else { 1.0 };
        let count = match op.interpolation {
            Interpolation::Nearest(_) => 1.0,
            Interpolation::Linear => 2.0 * (1.0 / stretch).ceil(),
            Interpolation::Cubic(_) => 2.0 * (2.0 / stretch).ceil(),
        } as usize;
        let (input, output, total) = (axis.input, axis.output, count.saturating_mul(axis.output));
        ensure!(
            total <= MOST_TAPS && u32::try_from(input).is_ok(),
            Unsupported,
            "resizing an axis from {input} to {output} is over the limit of {MOST_TAPS} taps"
        );
        let (last, locate) = ((input - 1) as f32, |index| op.coordinates.locate(axis, index));
        let source = |position: f32| (position as u32).min(input as u32 - 1);
        let outside = match op.coordinates {
            Coordinates::Crop(_) => {
                (0..output).filter(|&index| !(0.0..=last).contains(&locate(index))).collect()
            }
            _ => Vec::new(),
        };
        if let Interpolation::Nearest(rounding) = op.interpolation {
            let nearest = |index| source(round(rounding, axis.scale, locate(index)));
            let sources = (0..output).map(nearest).collect();
            return Ok(Self { count, sources, weights: Vec::new(), outside });
        }

        let (mut sources, mut weights) = (vec![0; total], vec![0.0; total]);
        for index in 0..output {
            let centre = locate(index);
            let (first, mut sum) = (centre.floor() + 1.0 - (count / 2) as f32, 0.0);
            for (tap, at) in (index..total).step_by(output).enumerate() {
                let position = first + tap as f32;
                sources[at] = source(position);
                if !op.exclude_outside || (0.0..=last).contains(&position) {
                    weights[at] = weight(op.interpolation, (position - centre).abs() * stretch);
                    sum += weights[at];
                }
            }
            if (op.antialias || op.exclude_outside) && sum != 0.0 {
                weights[index..].iter_mut().step_by(output).for_each(|weight| *weight /= sum);
            }
        }
        Ok(Self { count, sources, weights, outside })
    }
}

fn round(rounding: Neighbour, scale: f32, position: f32) -> f32 {
    let goes_up = match (rounding, position - position.floor()) {
        (Neighbour::HalfDown, fraction) => fraction > 0.5,
        (Neighbour::HalfUp, fraction) => fraction >= 0.5,
        (Neighbour::Down, _) => false,
        (Neighbour::Up, _) => true,
        (Neighbour::ByScale, _) => scale < 1.0,
    };
    if goes_up { position.ceil() } else { position.floor() }
}

fn weight(interpolation: Interpolation, distance: f32) -> f32 {
    match (interpolation, distance) {
        (Interpolation::Cubic(a), x @ ..=1.0) => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        (Interpolation::Cubic(a), x @ ..2.0) => a * (x - 1.0) * (x - 2.0) * (x - 2.0),
        _ => (1.0 - distance).max(0.0),
    }
}
