//! Builds a session's world from a program.

use std::sync::Arc;

use bevy_ecs::bundle::NoBundleEffect;
use bevy_ecs::prelude::*;
use stepwell_components::entities::{
    Branch, Constant, Guard, Input, Inputs, Operand, Output, Outputs,
};
use stepwell_components::entities::{Shape, State, Summary, Value, Workspace};
use stepwell_components::kernel::{Resized, Resizer};
use stepwell_components::memory::{Address, Memory, Slot};
use stepwell_components::program::{ActorDef, Carried, Home, Import, KernelDef, LoopDef, Program};
use stepwell_components::program::{Scanned, SegmentDef, Site, TensorDef, TensorId};
use stepwell_components::tap::Tap;
use stepwell_components::task::{Draw, Tasks};
use stepwell_components::{Layout, Result};

use crate::actors::{DataPrepare, LoopCount, LoopEntrance, Owner, Segment, Slotted, Stop};
use crate::brevity::Effort;
use crate::executor::Executors;
use crate::pipeline::Pipeline;
use crate::plan::{Plan, PlanCache};
use crate::runtime::{Changes, Given, Phase, Returned, Runtime, Settings};
use crate::state::States;
use crate::watch::WatchedNode;

/// Spawns the entities of `program`. Two worlds of one program have the same entity ids.
pub(crate) fn world(program: &Arc<Program>, settings: &Settings) -> Result<World> {
    let mut world = World::new();
    let spawned = Spawned { program, tensors: spawn_tensors(&mut world, program, settings) };
    let kernels: Vec<Entity> =
        world.spawn_batch(program.kernels.iter().map(|def| spawned.kernel(def))).collect();
    let entities =
        spawned.tensors.iter().chain(&kernels).map(|entity| entity.index_u32() as usize + 1).max();
    let route = spawned.actors(&mut world, &kernels);
    spawned.mark_ports(&mut world);
    spawned.mark_taps(&mut world, &kernels);

    // Each output has a spare slot, for a caller's memory that its kernel cannot write directly.
    let slots = program.slots + program.outputs.len();
    let runtimes = settings.devices.iter().map(|(_, runtime)| Arc::clone(runtime)).collect();
    let mut memory = Memory::on_devices(slots, runtimes, settings.memory_limit);
    for tensor in &program.tensors {
        if let Home::Constant(Some(slot), constant) = &tensor.home {
            memory.share(*slot, Arc::clone(constant));
        }
    }
    let inputs =
        program.inputs.iter().map(|(port, tensor)| (port.clone(), spawned.slotted(*tensor)));
    let runtime = Runtime {
        phase: Phase::End,
        failure: None,
        cursor: 0,
        segment: Entity::PLACEHOLDER,
        window: 0..0,
        launched: 0,
        key: Vec::new(),
        planning: false,
        is_reserved: false,
        forks: Vec::new(),
        changes: Changes::new(entities.unwrap_or(0)),
        visited: vec![u64::MAX; route.len()],
        route,
        attempt: 0,
        new_call: None,
        data_prepare: world.spawn(DataPrepare { inputs: inputs.collect() }).id(),
        loop_count: world.spawn(LoopCount::default()).id(),
        given: program.inputs.iter().map(|_| Given::default()).collect(),
        returned: spawned.returned(),
        copied_outputs: Vec::with_capacity(program.outputs.len()),
        states: States::new(program, |tensor| spawned.slotted(tensor)),
        program: Arc::clone(program),
        memory,
        executors: Executors::new(program, settings)?,
        progress: Default::default(),
        host_resizer: Resizer { copy: program.copies[Site::Host as usize].clone(), threads: 1 },
        cache: PlanCache::new(settings.plan_cache_bytes),
        pipeline: Pipeline::new(settings),
        strategy: settings.strategy,
        is_watched: false,
        interrupt: Default::default(),
        effort: Effort::new(Effort::UNKNOWN),
        draw: Draw { seed: settings.seed, ..Draw::default() },
        statistics: Default::default(),
    };
    world.insert_resource(runtime);
    Ok(world)
}

fn spawn_tensors(world: &mut World, program: &Program, settings: &Settings) -> Vec<Entity> {
    let bundle = |def: &TensorDef| {
        let (mut shape, mut value, mut address) =
            (Shape::default(), Value::default(), Address::default());
        match &def.home {
            Home::Constant(slot, constant) => {
                shape.set(Some(constant.shape()));
                (value, address) = (
                    Value(Some(Arc::clone(constant))),
                    slot.map_or(address, |slot| Address::start_of(slot, constant.byte_size())),
                );
            }
            Home::Slot(slot) => address.slot = *slot,
            Home::Arena | Home::Plan => {}
        }
        let site = match (&def.home, def.actor.map(|actor| &program.actors[actor])) {
            (Home::Arena, Some(ActorDef::Segment(segment))) => segment.site,
            _ => Site::Host,
        };
        (
            def.name.clone(),
            def.dtype,
            shape,
            Layout::DENSE,
            value,
            settings.devices[site as usize].0.clone(),
            address,
            def.lifetime,
            Owner(def.actor),
        )
    };
    // Passes are fastest while rows stay in spawn order, and adding a marker moves the last row.
    // So constants get theirs at once, and inputs and outputs are spawned last.
    let mut is_port = vec![false; program.tensors.len()];
    program.inputs.iter().chain(&program.outputs).for_each(|(_, tensor)| is_port[*tensor] = true);
    let is_constant = |id: &TensorId| matches!(program.tensors[*id].home, Home::Constant(..));
    let (constants, mut others): (Vec<_>, Vec<_>) =
        (0..program.tensors.len()).partition(is_constant);
    others.sort_by_key(|&id| is_port[id]);

    let mut entities = vec![Entity::PLACEHOLDER; program.tensors.len()];
    let spawned = world.spawn_batch(others.iter().map(|&id| bundle(&program.tensors[id])));
    spawned.zip(&others).for_each(|(entity, &id)| entities[id] = entity);
    let spawned =
        world.spawn_batch(constants.iter().map(|&id| (bundle(&program.tensors[id]), Constant)));
    spawned.zip(&constants).for_each(|(entity, &id)| entities[id] = entity);
    entities
}

struct Spawned<'a> {
    program: &'a Program,
    tensors: Vec<Entity>,
}

impl Spawned<'_> {
    fn slotted(&self, tensor: TensorId) -> Slotted {
        let slot = match self.program.tensors[tensor].home {
            Home::Slot(slot) | Home::Constant(Some(slot), _) => slot,
            Home::Arena | Home::Plan | Home::Constant(None, _) => Slot::ARENA,
        };
        Slotted { entity: self.tensors[tensor], slot, dtype: self.program.tensors[tensor].dtype }
    }

    fn kernel(&self, def: &KernelDef) -> impl Bundle<Effect: NoBundleEffect> + use<> {
        let operand = |&Operand { tensor, reads, planned, last_use }: &Operand<TensorId>| Operand {
            tensor: self.tensors[tensor],
            reads,
            planned,
            last_use,
        };
        let inputs = Inputs(def.inputs.iter().map(operand).collect());
        let outputs = Outputs(def.outputs.iter().map(operand).collect());
        let guard =
            Guard(def.guard.map(|Branch { gate, when }| Branch { gate: self.tensors[gate], when }));
        let identity =
            (def.origin.0[0].name.clone(), def.origin.clone(), def.op.clone(), def.kernel.clone());
        let plan = (Resized::default(), Workspace::default(), Tasks::default());
        (identity, inputs, outputs, def.rate, guard, def.stream, plan)
    }

    fn actors(&self, world: &mut World, kernels: &[Entity]) -> Vec<Stop> {
        let mut route = Vec::new();
        for (position, def) in self.program.actors.iter().enumerate() {
            let stop = match def {
                ActorDef::Segment(def) => {
                    Stop::Segment(world.spawn(self.segment(def, &route, kernels)).id())
                }
                ActorDef::Entrance(def) => {
                    Stop::Entrance(world.spawn(self.entrance(def, position)).id())
                }
                ActorDef::Exit(entrance) => match route[*entrance] {
                    Stop::Entrance(entity) | Stop::Segment(entity) | Stop::Exit(entity) => {
                        Stop::Exit(entity)
                    }
                },
            };
            route.push(stop);
        }
        route
    }

    fn segment(&self, def: &SegmentDef, before: &[Stop], kernels: &[Entity]) -> Segment {
        let import = |&Import { tensor, steers, in_memory }: &Import| Import {
            tensor: self.tensors[tensor],
            steers,
            in_memory,
        };
        let entrance = before.len().checked_sub(1);
        let is_steered = def
            .imports
            .iter()
            .any(|import| import.steers && self.program.tensors[import.tensor].actor == entrance);
        let turns_inside = match (before.last(), self.program.actors.get(before.len() + 1)) {
            (Some(&Stop::Entrance(entrance)), Some(ActorDef::Exit(_))) if !is_steered => {
                Some(entrance)
            }
            _ => None,
        };
        Segment {
            position: before.len(),
            kernels: kernels[def.kernels.clone()].to_vec(),
            imports: def.imports.iter().map(import).collect(),
            forks: def.forks.clone(),
            turns_inside,
            has_serial_work: false,
            plan: Plan { site: def.site, ..Plan::default() },
            timing: Default::default(),
            needs_packing: false,
        }
    }

    fn entrance(&self, def: &LoopDef, position: usize) -> LoopEntrance {
        let carried = |carried: &Carried| {
            let [initial, current, next, result] =
                [carried.initial, carried.current, carried.next, carried.result]
                    .map(|id| self.slotted(id));
            Carried { initial, current, next, result }
        };
        let scanned = |scanned: &Scanned| Scanned {
            element: self.slotted(scanned.element),
            result: self.slotted(scanned.result),
            declared: scanned.declared.clone(),
        };
        let [trips, enter, again, iteration] =
            [def.trips, def.enter, def.again, def.iteration].map(|id| self.slotted(id));
        let def = LoopDef {
            origin: def.origin.clone(),
            guard: def.guard.map(|Branch { gate, when }| Branch { gate: self.slotted(gate), when }),
            trips,
            enter,
            again,
            iteration,
            carried: def.carried.iter().map(carried).collect(),
            scanned: def.scanned.iter().map(scanned).collect(),
            exit: def.exit,
        };
        let elements = vec![Default::default(); def.scanned.len()];
        LoopEntrance {
            def,
            position,
            trips: 0,
            finished: 0,
            ended: false,
            again: Address::default(),
            elements,
        }
    }

    fn mark_ports(&self, world: &mut World) {
        let program = self.program;
        let (outputs, summaries) =
            program.outputs.split_at(program.outputs.len() - program.summaries);
        program
            .inputs
            .iter()
            .for_each(|(_, tensor)| _ = world.entity_mut(self.tensors[*tensor]).insert(Input));
        outputs
            .iter()
            .for_each(|(_, tensor)| _ = world.entity_mut(self.tensors[*tensor]).insert(Output));
        summaries
            .iter()
            .for_each(|(_, tensor)| _ = world.entity_mut(self.tensors[*tensor]).insert(Summary));
        for carry in &program.carries {
            world.entity_mut(self.tensors[program.inputs[carry.input].1]).insert(State);
        }
    }

    fn mark_taps(&self, world: &mut World, kernels: &[Entity]) {
        for (def, &kernel) in self.program.kernels.iter().zip(kernels) {
            if let Some(tap) = def.op.downcast::<Tap>() {
                let tensors = def.inputs.iter().map(|input| self.tensors[input.tensor]).collect();
                world.entity_mut(kernel).insert(WatchedNode::new(tap.clone(), tensors));
            }
        }
    }

    /// A kernel writes straight to a caller's memory, unless its slot is shared or swapped.
    fn returned(&self) -> Vec<Returned> {
        let program = self.program;
        let mut shared = vec![false; program.tensors.len()];
        program.carries.iter().for_each(|carry| shared[program.outputs[carry.output].1] = true);
        let returned = |(index, &(_, id)): (usize, &(_, TensorId))| {
            let by_kernel = program.tensors[id]
                .actor
                .is_some_and(|actor| matches!(program.actors[actor], ActorDef::Segment(_)));
            let (tensor, spare) = (self.slotted(id), Slot((program.slots + index) as u32));
            let is_direct = !std::mem::replace(&mut shared[id], true) && by_kernel;
            Returned { tensor, loan: if is_direct { tensor.slot } else { spare } }
        };
        program.outputs.iter().enumerate().map(returned).collect()
    }
}
