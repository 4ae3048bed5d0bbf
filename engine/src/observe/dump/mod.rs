//! Writes the operands of chosen nodes to files, in the layout of MindSpore's dump.

mod columns;
mod config;
mod pattern;
mod writer;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ahash::AHashSet;
use bevy_ecs::prelude::*;
use bevy_ecs::system::SystemParam;
pub use columns::Statistic;
pub use pattern::NodePattern;

use self::writer::{Entry, Iteration, Writer};
use super::finite::{Intent, examine};
use crate::world::{Constant, Input, LoopCount, Name, Op, Origin, Segment, Side, SourceNode};
use crate::world::{Tensors, WatchedNode};
use crate::{Engine, Error, Graph, Plugin, Result, Stage, ops};

const EVERY_STEP: RangeInclusive<u64> = 0..=u64::MAX;

/// Which of the chosen nodes are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trigger {
    /// All of them.
    #[default]
    Always,
    /// Those that [`CheckFinite`](super::CheckFinite) would report, with inputs and outputs. The
    /// step goes on, and [`FirstOverflow`] keeps the first report.
    Overflow {
        /// The most nodes to write in a session.
        limit: usize,
    },
    /// The inputs of one whose kernel fails.
    Failure,
}

/// The plugin that dumps. Start from [`new`](Self::new) or [`from_config`](Self::from_config).
///
/// A chosen node is not fused with others, so what is written is exactly its operands, under the
/// model's own names. Another thread does the writing; a step waits for it when the queue is full
/// and at its end, and fails if a file cannot be written.
#[derive(Clone, Debug)]
pub struct Dump {
    /// The folder to write in.
    pub folder: PathBuf,
    /// The name of the model's folder in it: letters, digits, `-` and `_`.
    pub net_name: String,
    /// The nodes to write, or none for all.
    pub nodes: Vec<NodePattern>,
    /// The steps to write, counted from 0.
    pub steps: Vec<RangeInclusive<u64>>,
    /// Whether to write a node's inputs, its outputs or both.
    pub sides: Vec<Side>,
    /// Whether to write `.npy` files.
    pub tensors: bool,
    /// The most elements of a tensor in its `.npy` file. A longer one is flattened and cut.
    pub sample: usize,
    /// The columns of `statistic.csv`, or none for no such file.
    pub statistics: Vec<Statistic>,
    /// Whether to write the model's inputs and the chosen nodes' weights, as `Parameter`.
    pub parameters: bool,
    /// Which of the chosen nodes to write.
    pub trigger: Trigger,
}

impl Dump {
    /// Writes every node's outputs on every step, as tensors and as statistics.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            net_name: "Net".into(),
            nodes: Vec::new(),
            steps: vec![EVERY_STEP],
            sides: vec![Side::Output],
            tensors: true,
            sample: usize::MAX,
            statistics: Statistic::ALL.to_vec(),
            parameters: false,
            trigger: Trigger::Always,
        }
    }

    /// The patterns that match no node of `graph`.
    pub fn unmatched<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = &'a NodePattern> {
        self.nodes.iter().filter(|pattern| !graph.sources().any(|node| pattern.matches(node)))
    }
}

impl Plugin for Dump {
    fn build(self, engine: &mut Engine) {
        let (dump, graphs) = (Arc::new(self), Arc::new(AtomicUsize::new(0)));
        let chooser = Arc::clone(&dump);
        let choose = move |node: &SourceNode| NodePattern::choose(&chooser.nodes, node);
        match dump.trigger {
            Trigger::Always => engine.after_node(choose, write_node),
            Trigger::Overflow { .. } => engine.after_node(choose, write_overflow),
            Trigger::Failure => engine
                .after_node(choose, |_: In<WatchedNode>, tensors: Tensors<'_, '_>| tensors.wait())
                .add_system(Stage::Launch.before(), note_launching::<true>)
                .add_system(Stage::Launch, note_launching::<false>)
                .on_failure(write_failed),
        };
        if dump.parameters {
            engine.add_system(Stage::Collect, write_parameters);
        }
        engine.add_system(Stage::Prepare.before(), begin_step);
        engine.add_system(Stage::Collect.after(), flush);
        engine.on_failure(|_: InMut<'_, Error>, state: ResMut<'_, Dumping>| flush(state));
        engine.add_setup(move |world| {
            let (dump, graphs) = (Arc::clone(&dump), Arc::clone(&graphs));
            world.insert_resource(Dumping { dump, graphs, progress: Progress::default() });
        });
    }
}

/// The resource with the first report of [`Trigger::Overflow`], once there is one.
#[derive(Resource, Clone, Debug)]
pub struct FirstOverflow(pub Error);

/// One session's dump.
#[derive(Resource)]
struct Dumping {
    dump: Arc<Dump>,
    /// Numbers the sessions that have written, so that each has a folder of its own.
    graphs: Arc<AtomicUsize>,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    graph: Option<usize>,
    /// The running step, if it is chosen.
    step: Option<u64>,
    /// The nodes written in it.
    task: usize,
    overflows: usize,
    is_launching: bool,
    writer: Option<Writer>,
}

fn begin_step(mut state: ResMut<'_, Dumping>, count: Single<'_, '_, &LoopCount>) {
    let is_chosen = |step: &u64| state.dump.steps.iter().any(|range| range.contains(step));
    let step = Some(count.total()).filter(is_chosen);
    (state.progress.step, state.progress.task, state.progress.is_launching) = (step, 0, false);
}

fn flush(mut state: ResMut<'_, Dumping>) -> Result {
    state.progress.writer.take().map_or(Ok(()), Writer::finish)
}

fn note_launching<const IS_LAUNCHING: bool>(mut state: ResMut<'_, Dumping>) {
    state.progress.is_launching = IS_LAUNCHING;
}

/// What it takes to queue a tensor.
#[derive(SystemParam)]
struct Sink<'w, 's> {
    state: ResMut<'w, Dumping>,
    tensors: Tensors<'w, 's>,
    segments: Query<'w, 's, &'static Segment>,
    kernels: Query<'w, 's, (&'static Origin, &'static Op)>,
}

impl Sink<'_, '_> {
    fn node(&mut self, node: &WatchedNode, sides: &[Side]) -> Result {
        for operand in node.operands().filter(|operand| sides.contains(&operand.side)) {
            self.tensor(node.source(), (operand.side, operand.slot), operand.tensor)?;
        }
        self.state.progress.task += 1;
        Ok(())
    }

    fn tensor(&mut self, node: &SourceNode, (side, slot): (Side, usize), tensor: Entity) -> Result {
        let Some(step) = self.state.progress.step else { return Ok(()) };
        let (tensor, task) = (self.tensors.snapshot(tensor)?, self.state.progress.task);
        let writer = self.state.progress.writer.take().map_or_else(|| self.start(step), Ok)?;
        let entry = Entry::now(node.clone(), task, (side, slot), tensor);
        self.state.progress.writer = Some(writer.push(entry)?);
        Ok(())
    }

    fn start(&mut self, step: u64) -> Result<Writer> {
        let order = self.state.progress.graph.is_none().then(|| self.execution_order());
        let Dumping { dump, graphs, progress } = &mut *self.state;
        let graph = *progress.graph.get_or_insert_with(|| graphs.fetch_add(1, Ordering::Relaxed));
        Writer::start(Iteration { dump: Arc::clone(dump), graph, step, order })
    }

    /// The names of the nodes that are left after folding, without the engine's own copies.
    fn execution_order(&self) -> Vec<Name> {
        let mut segments: Vec<&Segment> = self.segments.iter().collect();
        segments.sort_by_key(|segment| segment.position());
        let kernels = self.kernels.iter_many(segments.iter().flat_map(|segment| segment.kernels()));
        let is_copy =
            |op: &Op| op.is::<ops::Export>() || op.is::<ops::Publish>() || op.is::<ops::Transfer>();
        let nodes =
            kernels.flatten().filter(|(_, op)| !is_copy(op)).flat_map(|(origin, _)| &origin.0);
        let mut seen = AHashSet::new();
        nodes.map(|node| &node.name).filter(|&name| seen.insert(name)).cloned().collect()
    }
}

fn write_node(In(node): In<WatchedNode>, mut sink: Sink<'_, '_>) -> Result {
    let dump = Arc::clone(&sink.state.dump);
    sink.node(&node, &dump.sides)
}

fn write_overflow(
    In(node): In<WatchedNode>,
    mut sink: Sink<'_, '_>,
    mut intent: Intent<'_, '_>,
    mut commands: Commands<'_, '_>,
) -> Result {
    let Dumping { dump, progress, .. } = &mut *sink.state;
    let is_wanted =
        matches!(dump.trigger, Trigger::Overflow { limit } if progress.overflows < limit);
    if !is_wanted || progress.step.is_none() {
        return Ok(());
    }
    let Some(finding) = examine(&node, &sink.tensors, &mut intent)? else { return Ok(()) };
    if progress.overflows == 0 {
        commands.insert_resource(FirstOverflow(finding));
    }
    progress.overflows += 1;
    sink.node(&node, &[Side::Input, Side::Output])
}

/// Only a failure in Launch has inputs to show: before it, they are not yet computed.
fn write_failed(
    InMut(error): InMut<'_, Error>,
    mut sink: Sink<'_, '_>,
    nodes: Query<'_, '_, &WatchedNode>,
) -> Result {
    match nodes.iter().find(|node| Some(&*node.source().name) == error.node()) {
        Some(node) if sink.state.progress.is_launching => sink.node(node, &[Side::Input]),
        _ => Ok(()),
    }
}

fn write_parameters(
    mut sink: Sink<'_, '_>,
    nodes: Query<'_, '_, &WatchedNode>,
    inputs: Query<'_, '_, (&Name, Entity), With<Input>>,
    constants: Query<'_, '_, (), With<Constant>>,
) -> Result {
    if sink.state.progress.step.is_none() {
        return Ok(());
    }
    // A constant that a node gives was folded, and is no weight.
    let mut seen: AHashSet<&Name> =
        nodes.iter().flat_map(WatchedNode::outputs).map(|output| output.name).collect();
    let weights = nodes.iter().flat_map(WatchedNode::inputs);
    let weights =
        weights.filter(|input| constants.contains(input.tensor) && seen.insert(input.name));
    for (name, tensor) in inputs.iter().chain(weights.map(|input| (input.name, input.tensor))) {
        let node = SourceNode { name: name.clone(), operator: "Parameter".into() };
        sink.tensor(&node, (Side::Output, 0), tensor)?;
    }
    Ok(())
}
