//! A profile as text.

use std::fmt;
use std::time::Duration;

use super::Profile;
use crate::Stage;
use crate::extend::Work;

/// The most kernels that are listed.
const HOTTEST: usize = 15;

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time| {
            let share = 100.0 * time_ratio(time, self.total());
            format!("{:>11} {share:>6.1}%", format!("{:.2?}", self.per_step(time)))
        };
        let heading = format!("{:>11} {:>7}", "a step", "share");
        let rates = format!("{:>8} {:>7}", "GFLOP/s", "GB/s");
        let Self { steps, plan_hits, plan_misses, .. } = self;
        writeln!(f, "{steps} steps; plans: {plan_hits} hits, {plan_misses} misses\n")?;

        writeln!(f, "{:<20} {heading}", "")?;
        writeln!(f, "{:<20} {}", "compute", time(self.compute()))?;
        writeln!(f, "{:<20} {}", "scheduling", time(self.scheduling()))?;
        writeln!(f, "{:<20} {}", "profiling", time(self.observing()))?;

        writeln!(f, "\n{:<20} {heading} {:>8}", "stage", "fired")?;
        for stage in Stage::ALL {
            let (spent, fired) = (time(self.stages.time(stage)), self.stages.firings(stage));
            writeln!(f, "{:<20} {spent} {fired:>8}", format!("{stage:?}"))?;
        }

        writeln!(f, "\n{:<20} {heading} {rates} {:>8}", "operator", "kernels")?;
        for totals in self.operators() {
            let (spent, speed) = (time(totals.time), speed(totals.work, totals.time));
            writeln!(f, "{:<20} {spent} {speed} {:>8}", totals.operator, totals.kernels)?;
        }

        writeln!(f, "\n{:<20} {heading} {rates}  name", "hottest kernels")?;
        for kernel in self.kernels.iter().take(HOTTEST) {
            let (spent, speed) = (time(kernel.time), speed(kernel.work, kernel.time));
            write!(f, "{:<20} {spent} {speed}  {}", kernel.operator, kernel.name.escape_debug())?;
            match kernel.origin.0.len() {
                0 | 1 => writeln!(f)?,
                nodes => writeln!(f, " and {} more", nodes - 1)?,
            }
        }
        Ok(())
    }
}

fn time_ratio(part: Duration, whole: Duration) -> f64 {
    if whole.is_zero() { 0.0 } else { part.div_duration_f64(whole) }
}

fn speed(work: Work, time: Duration) -> String {
    let rate = |amount: u64| match amount {
        0 => "-".to_owned(),
        _ => format!("{:.1}", amount as f64 / time.as_nanos().max(1) as f64),
    };
    format!("{:>8} {:>7}", rate(work.flops), rate(work.bytes))
}
