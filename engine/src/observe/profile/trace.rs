//! A profile in Chrome's trace format.

use std::io::Write;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Profile, Span, Subject};
use crate::Result;

impl Profile {
    /// Writes the timeline as Chrome trace JSON, which Perfetto opens. Launches nest in stages.
    pub fn write_trace(&self, out: impl Write) -> Result {
        let mut spans: Vec<&Span> = self.timeline.iter().collect();
        spans.sort_by_key(|span| (span.start, std::cmp::Reverse(span.length)));
        let events: Vec<Value> = spans.into_iter().map(|span| self.event(span)).collect();
        let trace = json!({ "displayTimeUnit": "ns", "traceEvents": events });
        Ok(serde_json::to_writer(out, &trace).map_err(std::io::Error::from)?)
    }

    fn event(&self, span: &Span) -> Value {
        let (name, category, arguments) = match span.subject {
            Subject::Stage(stage) => (format!("{stage:?}"), "stage", json!({})),
            Subject::Kernel(position) => {
                let kernel = &self.kernels[position];
                let nodes: Vec<&str> = kernel.origin.0.iter().map(|node| &*node.name).collect();
                let arguments = json!({ "operator": kernel.operator, "nodes": nodes });
                (kernel.name.to_string(), "kernel", arguments)
            }
        };
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        json!({
            "name": name, "cat": category, "ph": "X", "pid": 1, "tid": 1, "args": arguments,
            "ts": microseconds(span.start), "dur": microseconds(span.length),
        })
    }
}
