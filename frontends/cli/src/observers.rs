//! The options that add the observers' plugins.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::Args;
use stepwell::observe::{CheckFinite, Dump, FirstOverflow, NodePattern, Recorder};
use stepwell::{Engine, Model, Plugin, Result, Session};

/// An alias, since clap would take a `Vec` for an option that is repeated.
type Steps = Vec<RangeInclusive<u64>>;

#[derive(Args)]
#[command(next_help_heading = "Observers")]
pub(crate) struct ObserverOptions {
    /// Write each node's outputs here, as .npy files and statistic.csv
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// Dump only the nodes of this name or operator, or that match `name-regex(...)`
    #[arg(long, value_name = "PATTERN", requires = "dump")]
    dump_node: Vec<NodePattern>,
    /// Dump only these steps, such as `0|5-8`
    #[arg(long, value_name = "STEPS", requires = "dump", value_parser = Dump::parse_steps)]
    dump_steps: Option<Steps>,
    /// Dump as this MindSpore dump JSON says
    #[arg(long, value_name = "FILE", conflicts_with = "dump")]
    dump_config: Option<PathBuf>,
    /// Fail at the first node that makes a NaN or an infinity
    #[arg(long)]
    check_finite: bool,
    /// List the last N launches in the error of a failed step
    #[arg(long, value_name = "N")]
    record: Option<usize>,
}

impl ObserverOptions {
    /// Adds the plugins to `engine`, and gives it to `load`.
    pub(crate) fn load(
        &self,
        mut engine: Engine,
        load: impl FnOnce(Engine) -> Result<Model>,
    ) -> Result<Model> {
        let dump = self.dump()?;
        if let Some(dump) = &dump {
            dump.clone().build(&mut engine);
        }
        if self.check_finite {
            CheckFinite.build(&mut engine);
        }
        if let Some(capacity) = self.record {
            Recorder { capacity }.build(&mut engine);
        }
        let model = load(engine)?;
        for pattern in dump.iter().flat_map(|dump| dump.unmatched(model.graph())) {
            eprintln!("warning: no node to dump matches '{pattern}'");
        }
        Ok(model)
    }

    fn dump(&self) -> Result<Option<Dump>> {
        let Some(folder) = &self.dump else {
            return self.dump_config.as_ref().map(Dump::from_config).transpose();
        };
        let all = Dump::new(folder);
        let steps = self.dump_steps.clone().unwrap_or(all.steps);
        Ok(Some(Dump { nodes: self.dump_node.clone(), steps, ..all }))
    }
}

/// Names the first node that a dump in overflow mode wrote, if there was one.
pub(crate) fn report_overflow(session: &mut Session) -> Result {
    if let Some(FirstOverflow(finding)) = session.world()?.get_resource() {
        eprintln!("overflow: {finding}");
    }
    Ok(())
}
