//! Turns jumps between functions into the graph's branches.
//!
//! Each function of a call's [`Flow`] is read once, when every jump to it has been read. Until
//! then, the jumps are [`Exit`]s, and those of a branch's two sides are merged. So the code after
//! an `if` is not copied into its sides, and `break`, `continue` and `return` need no more.

use ahash::{AHashMap, AHashSet};
use stepwell_components::{DType, Result, Tensor, bail, ensure};
use stepwell_graph::ops::{Cast, Gate};
use stepwell_graph::{GraphBuilder, ValueId};

use super::memory::{Memory, Place, Writes};
use super::program::Flow;
use super::reader::{Ending, Reader};
use super::value::{Kind, Value};

/// The most branches, loops and calls around a node, which bounds the reader's own stack.
const MAX_DEPTH: usize = 64;

/// A way out of the code that was read so far. When the model runs, exactly one is taken.
#[derive(Clone)]
pub(super) struct Exit {
    /// The function that it jumps to, unless it returns.
    pub target: Option<usize>,
    /// How many of the flow's jumps it stands for.
    pub jumps: usize,
    /// Whether it is taken. That means nothing once it is the only one left.
    pub taken: Option<ValueId>,
    /// The arguments as a tuple, or the result.
    pub value: Value,
}

impl Exit {
    fn to(target: Option<usize>, value: Value) -> Vec<Self> {
        vec![Self { target, jumps: 1, taken: None, value }]
    }

    /// Whether it is taken, given that it is one of `count`.
    pub fn flag(&self, builder: &mut GraphBuilder, count: usize) -> ValueId {
        self.taken.filter(|_| count > 1).unwrap_or_else(|| builder.scalar(true))
    }
}

/// The part of a flow that is being read.
#[derive(Clone, Copy)]
pub(super) struct Region<'f> {
    pub flow: &'f Flow,
    /// The header and the functions of the innermost loop.
    pub within: Option<(usize, &'f AHashSet<usize>)>,
}

impl Region<'_> {
    fn is_ready(self, exit: &Exit) -> bool {
        exit.target.is_some_and(|target| {
            let is_inside = |(header, members): (usize, &AHashSet<_>)| {
                target != header && members.contains(&target)
            };
            exit.jumps >= self.flow.entries(target) && self.within.is_none_or(is_inside)
        })
    }
}

impl Reader<'_> {
    /// Reads a call to its end, and gives its result.
    pub fn call(
        &mut self,
        builder: &mut GraphBuilder,
        callee: &Value,
        arguments: &[Value],
    ) -> Result<Value> {
        match self.nested(|reader| reader.dispatch(builder, None, callee, arguments))?.pop() {
            Some(exit) => Ok(exit.value),
            None => bail!(Unsupported, "a function always raises an exception"),
        }
    }

    pub fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        ensure!(
            self.depth < MAX_DEPTH,
            Unsupported,
            "calls, branches and loops nest over {MAX_DEPTH} deep"
        );
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }

    /// Jumps to `callee` within `region`, or without one reads all of a call to it.
    pub fn dispatch(
        &mut self,
        builder: &mut GraphBuilder,
        region: Option<Region<'_>>,
        callee: &Value,
        arguments: &[Value],
    ) -> Result<Vec<Exit>> {
        let Value::Group(group) = callee else { return callee.refuse("a function") };
        match (group.kind, &group.items[..]) {
            (Kind::Closure(function), bound) => {
                let arguments = Value::tuple([bound, arguments].concat())?;
                match region {
                    _ if self.program.functions[function].raises => {
                        self.evaluate(builder, function, &arguments).map(|_| Vec::new())
                    }
                    Some(_) => Ok(Exit::to(Some(function), arguments)),
                    None => self.read_call(builder, function, arguments),
                }
            }
            (Kind::Choice, [condition, taken, otherwise]) => {
                let condition = self.condition(builder, condition)?;
                let side = |when| if when { taken } else { otherwise };
                // After an assertion, the code goes on outside any branch.
                if let Some(when) = [true, false].into_iter().find(|&when| self.raises(side(when)))
                {
                    let gate = builder.apply(Gate, &[condition])?;
                    builder.side(gate, when, |builder| {
                        self.dispatch(builder, region, side(when), arguments)
                    })?;
                    return self
                        .nested(|reader| reader.dispatch(builder, region, side(!when), arguments));
                }
                self.fork(builder, condition, |reader, builder, when| {
                    let exits = reader.dispatch(builder, region, side(when), arguments)?;
                    match region {
                        Some(region) => reader.run(builder, region, exits),
                        None => Ok(exits),
                    }
                })
            }
            _ => callee.refuse("a function"),
        }
    }

    fn raises(&self, callee: &Value) -> bool {
        let Value::Group(group) = callee else { return false };
        matches!(group.kind, Kind::Closure(function) if self.program.functions[function].raises)
    }

    /// A tensor or a number as the `bool` that picks a side.
    pub fn condition(&self, builder: &mut GraphBuilder, value: &Value) -> Result<ValueId> {
        let value = self.memory.lower(builder, &self.memory.writes, value, DType::Bool)?;
        match builder.graph().value(value).dtype {
            DType::Bool => Ok(value),
            _ => builder.apply(Cast(DType::Bool), &[value]),
        }
    }

    fn read_call(
        &mut self,
        builder: &mut GraphBuilder,
        function: usize,
        arguments: Value,
    ) -> Result<Vec<Exit>> {
        let flow = Flow::new(self.program, function);
        self.spend(flow.size())?;
        let exits = self.run(
            builder,
            Region { flow: &flow, within: None },
            Exit::to(Some(function), arguments),
        )?;
        let returns = exits.iter().all(|exit| exit.target.is_none());
        ensure!(returns, Unsupported, "a loop is entered other than by its header");
        Ok(exits)
    }

    /// Reads every function of `region` that only `exits` lead to. Returns the exits that are left.
    pub fn run(
        &mut self,
        builder: &mut GraphBuilder,
        region: Region<'_>,
        mut exits: Vec<Exit>,
    ) -> Result<Vec<Exit>> {
        while let Some(position) = exits.iter().position(|exit| region.is_ready(exit)) {
            let exit = exits.remove(position);
            exits = match exit.target {
                Some(function) if exits.is_empty() => match region.flow.loop_of(function) {
                    Some(members) => self.nested(|reader| {
                        reader.read_loop(builder, region, (function, &members), &exit.value)
                    })?,
                    None => self.read_block(builder, region, function, &exit.value)?,
                },
                _ => {
                    let taken = exit.flag(builder, exits.len() + 1);
                    self.fork(builder, taken, |reader, builder, when| match when {
                        true => reader.run(builder, region, vec![exit.clone()]),
                        false => Ok(exits.clone()),
                    })?
                }
            };
        }
        Ok(exits)
    }

    pub fn read_block(
        &mut self,
        builder: &mut GraphBuilder,
        region: Region<'_>,
        function: usize,
        arguments: &Value,
    ) -> Result<Vec<Exit>> {
        match self.evaluate(builder, function, arguments)? {
            Ending::Return(result) => Ok(Exit::to(None, result)),
            Ending::Jump(callee, arguments) => {
                self.dispatch(builder, Some(region), &callee, &arguments)
            }
            Ending::Raise => Ok(Vec::new()),
        }
    }

    /// The one of two values that `condition` picks.
    pub fn select(
        &mut self,
        builder: &mut GraphBuilder,
        condition: &Value,
        sides: [&Value; 2],
    ) -> Result<Value> {
        if sides.iter().all(|side| side.is_callable()) {
            return Value::group(
                Kind::Choice,
                [condition, sides[0], sides[1]].map(Value::clone).into(),
            );
        }
        let condition = self.condition(builder, condition)?;
        let side = |when: bool| Exit::to(None, sides[usize::from(!when)].clone());
        Ok(self.fork(builder, condition, |_, _, when| Ok(side(when)))?.remove(0).value)
    }

    /// Reads both sides of a branch, and merges their exits and what they wrote.
    fn fork(
        &mut self,
        builder: &mut GraphBuilder,
        condition: ValueId,
        mut side: impl FnMut(&mut Self, &mut GraphBuilder, bool) -> Result<Vec<Exit>>,
    ) -> Result<Vec<Exit>> {
        let (gate, inner) = (builder.apply(Gate, &[condition])?, self.memory.next());
        let before = self.memory.writes.clone();
        let mut read = |when| -> Result<_> {
            let exits = self
                .nested(|reader| builder.side(gate, when, |builder| side(reader, builder, when)))?;
            let writes = std::mem::replace(&mut self.memory.writes, before.clone());
            self.spend(writes.len() + exits.iter().map(|exit| exit.value.size()).sum::<usize>())?;
            Ok((exits, writes))
        };
        let ((taken, first), (otherwise, second)) = (read(true)?, read(false)?);
        let (memory, merged) = (&mut self.memory, AHashMap::new());
        let mut join = Join { builder, memory, gate, inner, writes: [&first, &second], merged };
        join.writes()?;
        join.exits([&taken, &otherwise])
    }
}

/// What stands for a tensor where the code that computes it did not run.
pub(super) fn stand_in(builder: &mut GraphBuilder, dtype: DType) -> Result<ValueId> {
    Ok(builder.constant(Tensor::zeros(dtype, &[])?))
}

/// The end of a branch. Arrays hold the side where the condition holds, then the other.
struct Join<'a> {
    builder: &'a mut GraphBuilder,
    memory: &'a mut Memory,
    gate: ValueId,
    /// The first place that was made inside the branch.
    inner: Place,
    writes: [&'a Writes; 2],
    merged: AHashMap<[Option<Place>; 2], Place>,
}

impl Join<'_> {
    fn writes(&mut self) -> Result {
        let mut places: Vec<Place> =
            self.writes.iter().flat_map(|writes| writes.keys()).copied().collect();
        places.retain(|&place| place < self.inner);
        places.sort_unstable();
        places.dedup();
        for place in places {
            let merged = match self.writes.map(|writes| self.memory.held(writes, place)) {
                [Some(a), Some(b)] if a == b => Some(a),
                [Some(a), Some(b)] => Some(self.builder.merge(self.gate, a, b)?),
                _ => None,
            };
            self.memory.writes.insert(place, merged);
        }
        Ok(())
    }

    fn exits(&mut self, sides: [&[Exit]; 2]) -> Result<Vec<Exit>> {
        let by_target =
            sides.map(|exits| AHashMap::from_iter(exits.iter().map(|exit| (exit.target, exit))));
        let mut targets: Vec<_> = sides.into_iter().flatten().map(|exit| exit.target).collect();
        targets.sort_unstable();
        targets.dedup();
        let join = |&target: &Option<usize>| {
            let exits = [0, 1].map(|side| by_target[side].get(&target).copied());
            let [a, b] = [0, 1].map(|side| match exits[side] {
                Some(exit) => exit.flag(self.builder, sides[side].len()),
                None => self.builder.scalar(false),
            });
            Ok(Exit {
                target,
                jumps: exits.iter().flatten().map(|exit| exit.jumps).sum(),
                taken: Some(self.builder.merge(self.gate, a, b)?),
                value: self.value(exits.map(|exit| exit.map(|exit| &exit.value)))?,
            })
        };
        targets.iter().map(join).collect()
    }

    fn value(&mut self, sides: [Option<&Value>; 2]) -> Result<Value> {
        let [Some(a), Some(b)] = sides else {
            let value = sides[0].or(sides[1]).unwrap_or(&Value::None);
            return value.map_tensors(&mut |place| {
                let own = Value::Tensor(place);
                if place < self.inner {
                    Ok(own)
                } else {
                    self.tensor(sides.map(|side| side.and(Some(&own))))
                }
            });
        };
        if let Some((kind, pairs)) = a.zip(b) {
            let items = pairs.map(|(a, b)| self.value([Some(a), Some(b)]));
            Value::group(kind, items.collect::<Result<_>>()?)
        } else if a.is(b) {
            Ok(a.clone())
        } else if a.is_numeric() && b.is_numeric() {
            self.tensor(sides)
        } else if a.is_callable() && b.is_callable() {
            // The gradient of a branch: each side returns its own backward function.
            let condition = Value::Tensor(self.memory.add(self.gate, Some([].into())));
            let (a, b) = (self.value([Some(a), None])?, self.value([None, Some(b)])?);
            Value::group(Kind::Choice, vec![condition, a, b])
        } else {
            Ok(Value::Unusable("the sides of a branch give different kinds of value".into()))
        }
    }

    /// Merges two tensors or numbers, or lets one out of its side.
    fn tensor(&mut self, sides: [Option<&Value>; 2]) -> Result<Value> {
        let key = sides
            .map(|side| if let Some(&Value::Tensor(place)) = side { Some(place) } else { None });
        let has_number = sides.iter().any(|side| matches!(side, Some(Value::Number(_))));
        if let Some(&place) = self.merged.get(&key).filter(|_| !has_number) {
            return Ok(Value::Tensor(place));
        }
        let [first, last] =
            [0, 1].map(|side| sides[side].or(sides[1 - side]).unwrap_or(&Value::None));
        let dtype = self.memory.dtype(self.builder, first, last);
        let [a, b] = [0, 1].map(|side| match sides[side] {
            Some(value) => self.memory.lower(self.builder, self.writes[side], value, dtype),
            None => stand_in(self.builder, dtype),
        });
        let place =
            self.memory.add(self.builder.merge(self.gate, a?, b?)?, self.memory.sizes(first));
        self.memory.widen(place, last);
        sides.iter().flatten().for_each(|source| self.memory.pass_on(self.builder, place, source));
        if !has_number {
            self.merged.insert(key, place);
        }
        Ok(Value::Tensor(place))
    }
}
