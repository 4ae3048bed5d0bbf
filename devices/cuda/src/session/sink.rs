//! Task sink: decides which launches become CUDA graphs.
//!
//! A plan that comes again at the same addresses gets a graph of its own, and then costs one call.
//! A decoder has a new plan for each token, but always the same kernels. Such plans share one
//! graph, which is given the arguments that changed. Anything else is issued kernel by kernel.

use std::collections::VecDeque;
use std::sync::Arc;

use ahash::AHashMap;
use stepwell_components::Result;

use super::graph::Graph;
use super::issue::Issuer;
use crate::commands::{Structure, Writer};
use crate::driver::{Context, Stream};

/// The most graphs that are kept, and the most commands in all of them.
const MOST_GRAPHS: usize = 256;
const MOST_COMMANDS: usize = 1 << 16;

/// How many keys and structures that came once are remembered.
const REMEMBERED: usize = 2 * MOST_GRAPHS;

struct Kept {
    graph: Graph,
    /// The key that it is for, or none if it is shared.
    key: Option<Vec<u64>>,
    last_use: u64,
}

pub(super) struct Sink {
    /// By the hash of their key or structure.
    graphs: AHashMap<u64, Kept>,
    seen: VecDeque<u64>,
    hasher: ahash::RandomState,
    launches: u64,
    capturing: Stream,
    context: Arc<Context>,
}

impl Sink {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let (graphs, seen, hasher) = Default::default();
        let (capturing, context) = (Stream::new(context)?, Arc::clone(context));
        Ok(Self { graphs, seen, hasher, launches: 0, capturing, context })
    }

    /// Launches the graph of `key` if there is one, and returns whether its kernels check their
    /// data.
    pub(super) fn replay(&mut self, key: &[u64], stream: &Stream) -> Result<Option<bool>> {
        self.launches += 1;
        let kept = self.graphs.get_mut(&self.hasher.hash_one(key));
        let Some(kept) = kept.filter(|kept| kept.key.as_deref() == Some(key)) else {
            return Ok(None);
        };
        kept.last_use = self.launches;
        kept.graph.launch(stream).map(|()| Some(kept.graph.commands.checks))
    }

    /// Launches the writer's commands, and returns whether it did so as a graph.
    pub(super) fn submit(
        &mut self,
        key: Option<&[u64]>,
        writer: &Writer,
        issuer: &mut Issuer,
        stream: &Stream,
    ) -> Result<bool> {
        let is_worthwhile = (2..=MOST_COMMANDS).contains(&writer.commands.list.len());
        let found = key.filter(|_| is_worthwhile).and_then(|key| self.find(key, writer, issuer));
        let Some((hash, kept)) = found else {
            return issuer.issue(writer, stream, &mut |_| Ok(())).map(|()| false);
        };
        kept.graph.launch(stream)?;
        self.keep(hash, kept);
        Ok(true)
    }

    /// A graph of the writer's commands, if they have earned one. If it cannot be made, as when
    /// another thread waits for the whole device meanwhile, they can still be issued.
    fn find(&mut self, key: &[u64], writer: &Writer, issuer: &mut Issuer) -> Option<(u64, Kept)> {
        let (mut hash, mut key) = (self.hasher.hash_one(key), Some(key));
        if !self.has_seen(hash) {
            let structure = Structure(&writer.commands);
            (hash, key) = (self.hasher.hash_one(&structure), None);
            if let Some(mut shared) = self.graphs.remove(&hash) {
                let fits = shared.key.is_none() && structure.matches(&shared.graph.commands);
                return (fits && shared.graph.update(&writer.commands).is_ok())
                    .then_some((hash, shared));
            }
            self.has_seen(hash).then_some(())?;
        }
        issuer.prepare(writer).ok()?;
        let graph = Graph::capture(&self.context, writer, issuer, &self.capturing).ok()?;
        Some((hash, Kept { graph, key: key.map(<[u64]>::to_vec), last_use: 0 }))
    }

    /// Notes `hash`, and returns whether it came lately.
    fn has_seen(&mut self, hash: u64) -> bool {
        if self.seen.contains(&hash) {
            return true;
        }
        self.seen.truncate(REMEMBERED - 1);
        self.seen.push_front(hash);
        false
    }

    fn keep(&mut self, hash: u64, kept: Kept) {
        self.graphs.insert(hash, Kept { last_use: self.launches, ..kept });
        let size = |kept: &Kept| kept.graph.commands.list.len();
        while self.graphs.len() > MOST_GRAPHS
            || self.graphs.values().map(size).sum::<usize>() > MOST_COMMANDS
        {
            let oldest = self.graphs.values().map(|kept| kept.last_use).min();
            self.graphs.retain(|_, kept| Some(kept.last_use) != oldest);
        }
    }
}
