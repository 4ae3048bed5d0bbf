//! A profile as one self-contained page. The page's script draws it from the JSON made here.

use std::io::Write;
use std::time::Duration;

use serde_json::{Value, json};

use super::{KernelProfile, Profile, Span, Subject};
use crate::{Result, Stage};

impl Profile {
    /// Writes a page with the last step's timeline, the hottest kernels and the arena. It loads
    /// nothing from elsewhere.
    pub fn write_html(&self, title: &str, mut out: impl Write) -> Result {
        let stage = |stage| {
            let (time, fired) = (nanos(self.stages.time(stage)), self.stages.firings(stage));
            json!({ "name": format!("{stage:?}"), "time": time, "fired": fired })
        };
        let operators = self.operators().into_iter().map(|totals| {
            json!({
                "operator": totals.operator, "kernels": totals.kernels, "time": nanos(totals.time),
                "flops": totals.work.flops, "bytes": totals.work.bytes,
            })
        });
        let data = json!({
            "title": title, "steps": self.steps, "total": nanos(self.total()),
            "compute": nanos(self.compute()), "scheduling": nanos(self.scheduling()),
            "observing": nanos(self.observing()),
            "planHits": self.plan_hits, "planMisses": self.plan_misses,
            "stages": Stage::ALL.map(stage), "operators": operators.collect::<Value>(),
            "kernels": self.kernels.iter().map(kernel).collect::<Value>(),
            "spans": self.last_step().iter().map(span).collect::<Value>(),
            "arena": self.arena,
        });
        // With no `<` in it, no name can end the element that holds the data.
        let data = data.to_string().replace('<', "\\u003c");
        let (style, script) = (include_str!("page.css"), include_str!("page.js"));
        Ok(write!(out, include_str!("page.html"), style = style, data = data, script = script)?)
    }

    fn last_step(&self) -> &[Span] {
        let begins = |span: &Span| span.subject == Subject::Stage(Stage::Prepare);
        &self.timeline[self.timeline.iter().rposition(begins).unwrap_or(0)..]
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

fn kernel(kernel: &KernelProfile) -> Value {
    let nodes = kernel.origin.0.iter().map(|node| format!("{} {}", node.operator, node.name));
    json!({
        "name": &*kernel.name, "operator": kernel.operator, "nodes": nodes.collect::<Value>(),
        "shapes": kernel.shapes, "launches": kernel.launches, "time": nanos(kernel.time),
        "flops": kernel.work.flops, "bytes": kernel.work.bytes,
    })
}

fn span(span: &Span) -> Value {
    let (start, length) = (nanos(span.start), nanos(span.length));
    match span.subject {
        Subject::Stage(stage) => {
            json!({ "stage": stage as usize, "start": start, "length": length })
        }
        Subject::Kernel(kernel) => json!({ "kernel": kernel, "start": start, "length": length }),
    }
}
