//! Writes the program: tensors, kernels and actors, with the copies that join them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;
use stepwell_components::entities::{Branch, Lifetime, Operand, Origin, Rate, StreamId};
use stepwell_components::memory::Slot;
use stepwell_components::op::{Effect, Op, Reads};
use stepwell_components::program::{ActorDef, Carried, Carry, CarryMode, Home, KernelDef, LoopDef};
use stepwell_components::program::{Program, Scanned, SegmentDef, Site, TensorDef, TensorId};
use stepwell_components::{DType, Result};

use super::place::{Placed, Targets};
use super::route::Stop;
use super::segment::{self, Draft};
use crate::ops::{Append, Export, LoopExit, Publish, Transfer};
use crate::{Graph, Node, Scope, ValueId};

struct Emitter<'a> {
    graph: &'a Graph,
    targets: Targets<'a>,
    tensors: Vec<TensorDef>,
    /// The tensor of each value, once it has one.
    ids: Vec<Option<TensorId>>,
    /// The kernels of each actor.
    drafts: Vec<Draft>,
    /// The copy in a segment's arena of a per-shape value, or of one in the host's memory.
    published: AHashMap<(ValueId, usize), TensorId>,
    /// The copy in a slot of a tensor that outlives its segment, and the last actor to read it.
    exported: AHashMap<TensorId, (TensorId, usize)>,
    /// The entrances of the loops that the current actor is in.
    open_loops: Vec<usize>,
    /// For each entrance, its exit.
    exits: AHashMap<usize, usize>,
    slots: u32,
}

pub(super) fn program(
    graph: &Graph,
    placed: &[Placed],
    route: &[Stop],
    carries: Vec<Carry>,
    targets: Targets<'_>,
) -> Result<Program> {
    let mut emitter = Emitter {
        graph,
        targets,
        tensors: Vec::with_capacity(graph.values.len()),
        ids: vec![None; graph.values.len()],
        drafts: route.iter().map(|_| Draft::default()).collect(),
        published: AHashMap::new(),
        exported: AHashMap::new(),
        open_loops: Vec::new(),
        exits: match_loops(route),
        slots: Slot::DEVICE_ARENA.0 + 1,
    };
    let inputs =
        graph.inputs.iter().map(|(port, value)| (port.clone(), emitter.in_new_slot(*value, None)));
    let inputs: Vec<_> = inputs.collect();

    let mut actors = Vec::new();
    for (actor, stop) in route.iter().enumerate() {
        let def = match stop {
            Stop::Segment(site, nodes) => {
                emitter.drafts[actor].site = *site;
                for &position in nodes {
                    emitter.kernel_node(&graph.nodes[position], &placed[position], actor)?;
                }
                ActorDef::Segment(SegmentDef::default())
            }
            Stop::Entrance(position) => {
                ActorDef::Entrance(emitter.entrance(&graph.nodes[*position], actor)?)
            }
            Stop::Exit(position) => emitter.exit(&graph.nodes[*position], actor, &mut actors)?,
        };
        actors.push(def);
    }
    let output = |(port, value): &(_, ValueId)| {
        Ok((Clone::clone(port), emitter.in_slot(*value, usize::MAX)?))
    };
    let outputs = graph.outputs.iter().map(output).collect::<Result<Vec<_>>>()?;
    for carry in carries.iter().filter(|carry| matches!(carry.mode, CarryMode::Append(_))) {
        emitter.tensors[outputs[carry.output].1].home =
            emitter.tensors[inputs[carry.input].1].home.clone();
    }
    emitter.share_slots();

    let Emitter { mut tensors, drafts, slots, .. } = emitter;
    let mut kernels = Vec::with_capacity(drafts.iter().map(|draft| draft.kernels.len()).sum());
    for (actor, (def, draft)) in actors.iter_mut().zip(drafts).enumerate() {
        if let ActorDef::Segment(segment) = def {
            *segment = segment::finish(draft, actor, &mut tensors, &mut kernels);
        }
    }
    let (summaries, slots) = (graph.summaries, slots as usize);
    let sites = &[Site::Host, Site::Device][..=targets.main_site() as usize];
    let copy = |&site| targets.copy(site, &Export.into(), DType::U8);
    let copies = sites.iter().map(copy).collect::<Result<_>>()?;
    Ok(Program { tensors, kernels, actors, inputs, outputs, summaries, carries, slots, copies })
}

fn match_loops(route: &[Stop]) -> AHashMap<usize, usize> {
    let (mut open, mut exits) = (Vec::new(), AHashMap::new());
    for (actor, stop) in route.iter().enumerate() {
        match stop {
            Stop::Entrance(_) => open.push(actor),
            Stop::Exit(_) => exits.extend(open.pop().map(|entrance| (entrance, actor))),
            Stop::Segment(..) => {}
        }
    }
    exits
}

impl Emitter<'_> {
    fn new_slot(&mut self) -> Slot {
        self.slots += 1;
        Slot(self.slots - 1)
    }

    /// Adds a tensor with the name and type of `value`.
    fn new_tensor(&mut self, value: ValueId, home: Home, actor: Option<usize>) -> TensorId {
        let info = self.graph.value(value);
        let (name, dtype, lifetime) = (info.name.clone(), info.dtype, Lifetime::default());
        self.tensors.push(TensorDef { name, dtype, home, actor, lifetime });
        self.tensors.len() - 1
    }

    fn define(&mut self, value: ValueId, home: Home, actor: Option<usize>) -> TensorId {
        let tensor = self.new_tensor(value, home, actor);
        *self.ids[value.index()].insert(tensor)
    }

    fn in_new_slot(&mut self, value: ValueId, actor: Option<usize>) -> TensorId {
        let slot = self.new_slot();
        self.define(value, Home::Slot(slot), actor)
    }

    fn tensor(&mut self, value: ValueId) -> TensorId {
        self.ids[value.index()].unwrap_or_else(|| {
            let constant = self.graph.constant(value).expect("values are defined before their use");
            self.define(value, Home::Constant(None, Arc::clone(constant)), None)
        })
    }

    fn guard(&mut self, scope: Scope) -> Option<Branch<TensorId>> {
        let Scope::Branch(gate, when) = scope else { return None };
        Some(Branch { gate: self.tensor(gate), when })
    }

    /// The tensor from which a kernel launched in `actor` reads `value`. A device reads constants
    /// where they are, since its kernels keep their own forms of those.
    fn in_memory(&mut self, value: ValueId, actor: usize) -> Result<TensorId> {
        let tensor = self.tensor(value);
        match &self.tensors[tensor].home {
            Home::Plan => self.publish(Publish.into(), value, tensor, actor),
            Home::Arena if self.tensors[tensor].actor == Some(actor) => Ok(tensor),
            Home::Constant(..) => self.in_slot(value, actor),
            _ if self.targets.reaches_slots(self.drafts[actor].site) => self.in_slot(value, actor),
            _ => {
                let source = self.in_slot(value, actor)?;
                self.publish(Transfer::Upload.into(), value, source, actor)
            }
        }
    }

    /// The one copy by `op` of `source`, which holds `value`, in the arena of `actor`.
    fn publish(
        &mut self,
        op: Op,
        value: ValueId,
        source: TensorId,
        actor: usize,
    ) -> Result<TensorId> {
        if let Some(&tensor) = self.published.get(&(value, actor)) {
            return Ok(tensor);
        }
        let tensor = self.copy(op, value, source, Home::Arena, actor)?;
        Ok(*self.published.entry((value, actor)).or_insert(tensor))
    }

    /// The tensor that holds `value` in a slot until `reader` has run.
    fn in_slot(&mut self, value: ValueId, reader: usize) -> Result<TensorId> {
        let mut source = self.tensor(value);
        if let Home::Constant(None, constant) = self.tensors[source].home.clone() {
            self.tensors[source].home = Home::Constant(Some(self.new_slot()), constant);
        }
        let (Home::Arena | Home::Plan, Some(actor)) =
            (&self.tensors[source].home, self.tensors[source].actor)
        else {
            return Ok(source);
        };
        if let Home::Plan = self.tensors[source].home {
            source = self.publish(Publish.into(), value, source, actor)?;
        }
        // A loop reads again, on each turn, what was made before it.
        let outermost = self.open_loops.iter().find(|&&entrance| entrance > actor);
        let reader = outermost.map_or(reader, |entrance| self.exits[entrance]);
        if !self.exported.contains_key(&source) {
            let op = match self.targets.reaches_slots(self.drafts[actor].site) {
                true => Export.into(),
                false => Transfer::Download.into(),
            };
            let tensor = self.copy(op, value, source, Home::Slot(Slot::ARENA), actor)?;
            self.exported.insert(source, (tensor, reader));
        }
        let (tensor, last_reader) = self.exported.get_mut(&source).expect("just inserted");
        *last_reader = reader.max(*last_reader);
        Ok(*tensor)
    }

    /// Adds a kernel to `actor` that copies `source`, which holds `value`, to a new tensor.
    fn copy(
        &mut self,
        op: Op,
        value: ValueId,
        source: TensorId,
        home: Home,
        actor: usize,
    ) -> Result<TensorId> {
        let info = self.graph.value(value);
        let target = self.new_tensor(value, home, Some(actor));
        let kernel = KernelDef {
            origin: Origin::new(info.name.clone(), op.name()),
            kernel: self.targets.copy(self.drafts[actor].site, &op, info.dtype)?,
            inputs: [operand(source, op.reads(0))].into_iter().collect(),
            outputs: [operand(target, Reads::Data)].into(),
            op,
            rate: Rate::PerStep,
            guard: self.guard(info.scope),
            stream: StreamId::default(),
        };
        self.drafts[actor].kernels.push(kernel);
        Ok(target)
    }

    fn kernel_node(&mut self, node: &Node, placed: &Placed, actor: usize) -> Result {
        let (mut inputs, rate) = (SmallVec::new(), placed.rate);
        for (input, (value, reads)) in node.reads().enumerate() {
            let reads = match (reads, rate) {
                _ if placed.kernel.kept_input() == Some(input) => Reads::Shape,
                (Reads::Data, Rate::ShapeOnly) => Reads::Shape,
                (Reads::Data, Rate::PerShape) => Reads::Value,
                _ => reads,
            };
            let own = self.tensor(value);
            let tensor = match (reads, &self.tensors[own].home) {
                (Reads::Shape, _) | (Reads::Value, Home::Plan) => own,
                (Reads::Value, _) => self.in_slot(value, actor)?,
                (Reads::Data, _) => self.in_memory(value, actor)?,
            };
            inputs.push(operand(tensor, reads));
        }
        let has_slot = node.op.is::<Export>() || node.op.is::<Append>();
        let mut output = |value: ValueId| match rate {
            Rate::PerStep if has_slot => self.in_new_slot(value, Some(actor)),
            Rate::PerStep => self.define(value, Home::Arena, Some(actor)),
            Rate::PerShape | Rate::ShapeOnly => self.define(value, Home::Plan, Some(actor)),
        };
        let outputs =
            node.outputs.iter().map(|&value| operand(output(value), Reads::Data)).collect();
        let (origin, op, stream) = (node.origin.clone(), node.op.clone(), StreamId::default());
        let (kernel, guard) = (placed.kernel.clone(), self.guard(node.scope));
        let draft = &mut self.drafts[actor];
        if node.op.effect() == Effect::WritesState || !node.after.is_empty() {
            draft.ordered.push(draft.kernels.len());
        }
        draft.kernels.push(KernelDef { origin, op, kernel, inputs, outputs, rate, guard, stream });
        Ok(())
    }

    /// The loop so far: [`exit`](Self::exit) fills in what the body gives.
    fn entrance(&mut self, node: &Node, actor: usize) -> Result<LoopDef> {
        let inputs = node.inputs.iter().map(|&input| self.in_slot(input, actor));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let given: Vec<_> =
            node.outputs.iter().map(|&output| self.in_new_slot(output, Some(actor))).collect();
        let carry =
            |(&initial, &current)| Carried { initial, current, next: current, result: current };
        self.open_loops.push(actor);
        Ok(LoopDef {
            origin: node.origin.clone(),
            guard: self.guard(node.scope),
            trips: inputs[0],
            enter: inputs[1],
            again: inputs[1],
            iteration: given[0],
            carried: inputs[2..].iter().zip(&given[1..]).map(carry).collect(),
            scanned: Vec::new(),
            exit: self.exits[&actor],
        })
    }

    fn exit(&mut self, node: &Node, actor: usize, actors: &mut [ActorDef]) -> Result<ActorDef> {
        let inputs = node.inputs[1..].iter().map(|&input| self.in_slot(input, actor));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let entrance = self.open_loops.pop().expect("an exit follows its entrance");
        let (ActorDef::Entrance(def), Some(LoopExit { declared })) =
            (&mut actors[entrance], node.op.downcast())
        else {
            unreachable!("the route pairs entrances with exits");
        };
        def.again = inputs[0];
        let mut pairs = inputs[1..].iter().zip(&node.outputs);
        for (carried, (&next, &result)) in def.carried.iter_mut().zip(&mut pairs) {
            (carried.next, carried.result) = (next, self.in_new_slot(result, Some(entrance)));
        }
        for (declared, (&element, &result)) in declared.iter().cloned().zip(pairs) {
            def.scanned.push(Scanned {
                element,
                result: self.in_new_slot(result, Some(entrance)),
                declared,
            });
        }
        Ok(ActorDef::Exit(entrance))
    }

    /// Gives the exported tensors their slots. One whose readers have all run gives its slot up,
    /// but an output keeps one that no other tensor uses, since a caller may bind memory to it.
    fn share_slots(&mut self) {
        let mut exports: Vec<_> = self
            .exported
            .values()
            .map(|&(tensor, last)| (self.tensors[tensor].actor, tensor, last))
            .collect();
        exports.sort_unstable();
        let mut busy = BinaryHeap::new();
        for (writer, tensor, last_reader) in exports {
            let is_free =
                |&Reverse((until, _)): &_| Some(until) < writer && last_reader != usize::MAX;
            let freed = busy.peek().is_some_and(is_free).then(|| busy.pop()).flatten();
            let slot = freed.map_or_else(|| self.new_slot(), |Reverse((_, slot))| slot);
            busy.push(Reverse((last_reader, slot)));
            self.tensors[tensor].home = Home::Slot(slot);
        }
    }
}

fn operand(tensor: TensorId, reads: Reads) -> Operand<TensorId> {
    Operand { tensor, reads, planned: false, last_use: false }
}
