//! Choosing nodes by name or by operator.

use std::fmt;
use std::str::FromStr;

use regex_lite::Regex;

use crate::world::SourceNode;
use crate::{Error, Result, ensure, error};

/// Picks out nodes, in the notation of MindSpore's `kernels` list.
///
/// `name-regex(...)` matches the nodes whose whole name fits the expression. Any other text
/// matches the node of that name, and those whose operator contains it, in either case.
#[derive(Clone, Debug)]
pub struct NodePattern {
    text: String,
    regex: Option<Regex>,
}

impl NodePattern {
    /// Whether `patterns` pick `node`. No patterns pick every node.
    pub fn choose(patterns: &[Self], node: &SourceNode) -> bool {
        patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(node))
    }

    /// Whether it picks `node`.
    pub fn matches(&self, node: &SourceNode) -> bool {
        match &self.regex {
            Some(regex) => regex.is_match(&node.name),
            None => {
                *node.name == *self.text
                    || node.operator.to_lowercase().contains(&self.text.to_lowercase())
            }
        }
    }
}

impl FromStr for NodePattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), Invalid, "a node's name or operator cannot be empty");
        let expression = text.strip_prefix("name-regex(").and_then(|rest| rest.strip_suffix(')'));
        let regex = expression.map(|expression| Regex::new(&format!("^(?:{expression})$")));
        let regex = regex.transpose().map_err(|error| error!(Invalid, "{text}: {error}"))?;
        Ok(Self { text: text.into(), regex })
    }
}

impl fmt::Display for NodePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
