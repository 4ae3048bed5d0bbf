//! Lists every operator of a model that has no rule, so that one error names them all.

use std::collections::BTreeMap;

use stepwell_components::{Result, ensure};

/// For each operator, how many nodes have it and the name of the first.
#[derive(Default)]
pub(crate) struct UnknownOperators<'a>(BTreeMap<String, (usize, &'a str)>);

impl<'a> UnknownOperators<'a> {
    pub(crate) fn add(&mut self, operator: String, node: &'a str) {
        self.0.entry(operator).or_insert((0, node)).0 += 1;
    }

    /// Fails if there are any. `what` is the format's word for them.
    pub(crate) fn refuse(&self, what: &str) -> Result {
        let line = |(operator, (count, first)): (&String, &(usize, &str))| match count {
            1 => format!("\n  {operator} (node '{first}')"),
            _ => format!("\n  {operator} (node '{first}' and {} more)", count - 1),
        };
        let lines: String = self.0.iter().map(line).collect();
        ensure!(lines.is_empty(), Unsupported, "unsupported {what}:{lines}");
        Ok(())
    }
}
