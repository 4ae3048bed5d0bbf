//! How every benchmark is run.

use std::time::Duration;

use criterion::Criterion;

/// Runs `groups` as the command line says, measuring each case for `time` by default.
///
/// With the feature `flamegraph`, `--profile-time SECONDS` writes `flamegraph.svg` in each case's
/// folder under `target/criterion`.
pub fn run(time: Duration, groups: &[fn(&mut Criterion)]) {
    let criterion = Criterion::default().warm_up_time(time / 4).measurement_time(time);
    #[cfg(feature = "flamegraph")]
    let criterion = criterion.with_profiler(flame::Sampler(None));
    let mut criterion = criterion.sample_size(20).configure_from_args();
    groups.iter().for_each(|group| group(&mut criterion));
    criterion.final_summary();
}

#[cfg(feature = "flamegraph")]
mod flame {
    use std::fs::{File, create_dir_all};
    use std::path::Path;

    use pprof::ProfilerGuard;

    /// Prime, so that samples do not fall in step with anything periodic.
    const HERTZ: i32 = 997;

    pub(super) struct Sampler(pub Option<ProfilerGuard<'static>>);

    impl criterion::profiler::Profiler for Sampler {
        fn start_profiling(&mut self, _: &str, _: &Path) {
            self.0 = Some(ProfilerGuard::new(HERTZ).expect("cannot start sampling"));
        }

        fn stop_profiling(&mut self, _: &str, folder: &Path) {
            let Some(sampler) = self.0.take() else { return };
            let file = create_dir_all(folder).and(File::create(folder.join("flamegraph.svg")));
            let report = sampler.report().build().expect("cannot resolve the samples");
            report.flamegraph(file.expect("cannot create the file")).expect("cannot draw");
        }
    }
}
