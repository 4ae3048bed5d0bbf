//! Turns a cycle of jumps into the graph's loop.
//!
//! Which arguments and weights change from turn to turn shows only once the body has been read. So
//! it is read on the guess that none does, and again with what that found, until the guess holds.

use ahash::AHashSet;
use stepwell_components::{DType, Result, bail, ensure};
use stepwell_graph::ops::Compare;
use stepwell_graph::{GraphBuilder, LoopResults, ValueId};

use super::flow::{Exit, Region, stand_in};
use super::memory::{Memory, Place, Writes};
use super::reader::{Ending, Reader};
use super::value::{Kind, Value};

/// The guess at what a loop hands from turn to turn.
struct Carried {
    /// The first place that was made for the loop or in it.
    inner: Place,
    /// The header's arguments, in which each that changes has an inner place.
    arguments: Value,
    /// Those places, in the order of a walk, each with its type.
    varying: Vec<(Place, DType)>,
    /// The outer places that the body writes, and those that it spoils through an alias.
    written: Vec<Place>,
    spoilt: Vec<Place>,
    /// The types of what the body's exits take out of the loop.
    leaving: Vec<DType>,
    is_right: bool,
}

impl Carried {
    /// Makes `guess` cover `next`, the arguments of a jump back to the header.
    fn widen(
        &mut self,
        builder: &mut GraphBuilder,
        memory: &mut Memory,
        guess: &Value,
        next: &Value,
    ) -> Result<Value> {
        if let Some((kind, pairs)) = guess.zip(next) {
            let items = pairs.map(|(guess, next)| self.widen(builder, memory, guess, next));
            return Value::group(kind, items.collect::<Result<_>>()?);
        }
        let dtype = memory.dtype(builder, guess, next);
        let place = match *guess {
            Value::Tensor(place) if place >= self.inner && next.is_numeric() => place,
            Value::Unusable(_) => return Ok(guess.clone()),
            _ if guess.is(next) => return Ok(guess.clone()),
            _ if guess.is_numeric() && next.is_numeric() => {
                self.is_right = false;
                let place = memory.add(stand_in(builder, dtype)?, memory.sizes(guess));
                memory.pass_on(builder, place, guess);
                place
            }
            _ => {
                self.is_right = false;
                let reason = "a loop builds a list or a closure, as the gradient of a `while` does";
                return Ok(Value::Unusable(reason.into()));
            }
        };
        if matches!(*next, Value::Tensor(outer) if outer < self.inner) {
            memory.pass_on(builder, place, next);
        }
        self.is_right &= !memory.widen(place, next);
        self.varying.push((place, dtype));
        Ok(Value::Tensor(place))
    }

    /// Makes the guess cover one turn, which began with the writes `before`.
    fn learn(
        &mut self,
        builder: &mut GraphBuilder,
        memory: &mut Memory,
        before: &Writes,
        next: &Value,
    ) -> Result {
        self.varying.clear();
        self.arguments = self.widen(builder, memory, &self.arguments.clone(), next)?;
        for (&place, &now) in &memory.writes {
            let list = if now.is_some() { &mut self.written } else { &mut self.spoilt };
            if place < self.inner && now != memory.held(before, place) && !list.contains(&place) {
                list.push(place);
                self.is_right = false;
            }
        }
        self.written.retain(|place| !self.spoilt.contains(place));
        self.written.sort_unstable();
        Ok(())
    }

    /// What is carried, given the header's `arguments` and the writes so far.
    fn gather(
        &self,
        builder: &mut GraphBuilder,
        memory: &Memory,
        arguments: &Value,
    ) -> Result<Vec<ValueId>> {
        let (mut values, mut pending) = (Vec::new(), vec![(&self.arguments, arguments)]);
        while let Some((guess, given)) = pending.pop() {
            if let Some((_, pairs)) = guess.zip(given) {
                pending.extend(pairs.collect::<Vec<_>>().into_iter().rev());
            } else if matches!(*guess, Value::Tensor(place) if place >= self.inner) {
                let (_, dtype) = self.varying[values.len()];
                values.push(memory.lower(builder, &memory.writes, given, dtype)?);
            }
        }
        let written = self.written.iter().map(|&place| memory.read(place));
        values.into_iter().map(Ok).chain(written).collect()
    }

    /// Puts carried values in their places, and returns the rest of them.
    fn scatter<'v>(&self, memory: &mut Memory, values: &'v [ValueId]) -> &'v [ValueId] {
        let (varying, rest) = values.split_at(self.varying.len());
        let (written, leaving) = rest.split_at(self.written.len());
        self.varying
            .iter()
            .zip(varying)
            .for_each(|(&(place, _), &value)| memory.rebind(place, value));
        memory.writes.extend(self.written.iter().copied().zip(written.iter().copied().map(Some)));
        memory.writes.extend(self.spoilt.iter().map(|&place| (place, None)));
        leaving
    }
}

/// A header that only tests whether to go on.
struct Test {
    stays: ValueId,
    stay: Value,
    leave: Value,
    arguments: Vec<Value>,
}

impl Reader<'_> {
    /// Reads the loop of `members` that `header` heads, and returns the exits from it.
    pub fn read_loop(
        &mut self,
        builder: &mut GraphBuilder,
        outer: Region<'_>,
        (header, members): (usize, &AHashSet<usize>),
        arguments: &Value,
    ) -> Result<Vec<Exit>> {
        self.spend(members.len())?;
        let region = Region { within: Some((header, members)), ..outer };
        let leaves =
            |&member: &usize| self.program.successors(member).any(|next| !members.contains(&next));
        let ways_out: Vec<usize> = members.iter().copied().filter(leaves).collect();
        let name = &self.program.functions[header].graph.name;
        ensure!(!ways_out.is_empty(), Format, "function '{name}' calls itself without end");

        // A plain `while` is tested before the loop and at the end of its body, which then has no
        // branch, and turns without a new look at its plan.
        let writes = self.memory.writes.clone();
        let plain = builder.attempt(|builder| match ways_out == [header] {
            true => self.test(builder, region, arguments),
            false => Ok(None),
        })?;
        self.memory.writes = writes.clone();
        let mut carried = Carried {
            inner: self.memory.next(),
            arguments: arguments.clone(),
            varying: Vec::new(),
            written: Vec::new(),
            spoilt: Vec::new(),
            leaving: Vec::new(),
            is_right: false,
        };
        let enter = plain.map(|test| test.stays);
        let exits = loop {
            self.spend(arguments.size() + writes.len() + carried.written.len().pow(2) / 64)?;
            match builder
                .attempt(|builder| self.try_loop(builder, region, &mut carried, arguments, enter))?
            {
                Some(exits) => break exits,
                None => self.memory.writes = writes.clone(),
            }
            // The values that the varying places had went with the attempt.
            for &(place, dtype) in &carried.varying {
                self.memory.rebind(place, stand_in(builder, dtype)?);
            }
        };
        if enter.is_none() {
            return Ok(exits);
        }
        let test = self.plain_test(builder, region, &carried.arguments)?;
        self.dispatch(builder, Some(outer), &test.leave, &test.arguments)
    }

    /// Reads the header, which is a test if it has no effect and picks between staying and leaving.
    fn test(
        &mut self,
        builder: &mut GraphBuilder,
        region: Region<'_>,
        arguments: &Value,
    ) -> Result<Option<Test>> {
        let Some((header, members)) = region.within else { return Ok(None) };
        let (first, changes) = (builder.graph().nodes().len(), self.memory.changes);
        let Ending::Jump(Value::Group(callee), arguments) =
            self.evaluate(builder, header, arguments)?
        else {
            return Ok(None);
        };
        let is_pure = builder.graph().nodes()[first..].iter().all(|node| node.is_pure());
        let (Kind::Choice, [condition, taken, otherwise], true) =
            (callee.kind, &callee.items[..], is_pure && changes == self.memory.changes)
        else {
            return Ok(None);
        };
        let mut stays = self.condition(builder, condition)?;
        let (mut stay, mut leave) = (taken.clone(), otherwise.clone());
        let is_member =
            |kind| matches!(kind, Kind::Closure(function) if members.contains(&function));
        if !matches!(taken, Value::Group(group) if is_member(group.kind)) {
            let never = builder.scalar(false);
            stays = builder.apply(Compare::Equal, &[stays, never])?;
            std::mem::swap(&mut stay, &mut leave);
        }
        Ok(Some(Test { stays, stay, leave, arguments }))
    }

    fn plain_test(
        &mut self,
        builder: &mut GraphBuilder,
        region: Region<'_>,
        arguments: &Value,
    ) -> Result<Test> {
        match self.test(builder, region, arguments)? {
            Some(test) => Ok(test),
            None => bail!(Unsupported, "a loop's condition has an effect on only some turns"),
        }
    }

    /// Adds the loop, unless the guess proves wrong. Only a plain `while` has a condition to
    /// `enter`.
    fn try_loop(
        &mut self,
        builder: &mut GraphBuilder,
        region: Region<'_>,
        carried: &mut Carried,
        arguments: &Value,
        enter: Option<ValueId>,
    ) -> Result<Option<Vec<Exit>>> {
        let mut initial = carried.gather(builder, &self.memory, arguments)?;
        for &dtype in &carried.leaving {
            initial.push(stand_in(builder, dtype)?);
        }
        carried.is_right = true;
        let (trips, mut exits, mut leaving) = (builder.scalar(i64::MAX), Vec::new(), Vec::new());
        let results = builder.repeat(trips, enter, &initial, |builder, body| {
            carried.scatter(&mut self.memory, &body.carried);
            let before = self.memory.writes.clone();
            let back;
            (back, exits) = self.read_turn(builder, region, &carried.arguments, enter.is_some())?;
            carried.learn(builder, &mut self.memory, &before, &back.value)?;
            leaving = self.let_out(builder, carried.inner, &mut exits)?;
            let leaving =
                leaving.iter().map(|&place| self.memory.read(place)).collect::<Result<Vec<_>>>()?;
            let dtypes: Vec<_> =
                leaving.iter().map(|&value| builder.graph().value(value).dtype).collect();
            carried.is_right &= std::mem::replace(&mut carried.leaving, dtypes) == carried.leaving;
            if !carried.is_right {
                return Ok(LoopResults { carried: body.carried, ..LoopResults::default() });
            }
            let next = [carried.gather(builder, &self.memory, &back.value)?, leaving].concat();
            let again = match enter {
                Some(_) => self.plain_test(builder, region, &back.value)?.stays,
                None => back.flag(builder, exits.len() + 1),
            };
            Ok(LoopResults { again: Some(again), carried: next, scanned: Vec::new() })
        })?;
        if !carried.is_right {
            return Ok(None);
        }
        self.memory.writes.retain(|&place, _| place < carried.inner);
        let results = carried.scatter(&mut self.memory, &results);
        leaving.iter().zip(results).for_each(|(&place, &result)| self.memory.rebind(place, result));
        exits.iter_mut().zip(results).for_each(|(exit, &taken)| exit.taken = Some(taken));
        Ok(Some(exits))
    }

    /// Reads the body. Returns its jump back to the header, and its other exits.
    fn read_turn(
        &mut self,
        builder: &mut GraphBuilder,
        region: Region<'_>,
        arguments: &Value,
        is_plain: bool,
    ) -> Result<(Exit, Vec<Exit>)> {
        let header = region.within.map(|(header, _)| header);
        let exits = match header.filter(|_| !is_plain) {
            Some(header) => self.read_block(builder, region, header, arguments)?,
            None => {
                let test = self.plain_test(builder, region, arguments)?;
                self.dispatch(builder, Some(region), &test.stay, &test.arguments)?
            }
        };
        let mut exits = self.run(builder, region, exits)?;
        match exits.iter().position(|exit| exit.target == header) {
            Some(back) if exits.len() == 1 || !is_plain => Ok((exits.remove(back), exits)),
            _ => bail!(Unsupported, "a loop is entered other than by its header"),
        }
    }

    /// Gives what `exits` take out of the loop places of its own. Returns those places, with one
    /// for whether each exit is taken first.
    fn let_out(
        &mut self,
        builder: &mut GraphBuilder,
        inner: Place,
        exits: &mut [Exit],
    ) -> Result<Vec<Place>> {
        let (memory, count) = (&mut self.memory, exits.len() + 1);
        let mut places: Vec<_> =
            exits.iter().map(|exit| memory.add(exit.flag(builder, count), None)).collect();
        for exit in exits {
            exit.value = exit.value.map_tensors(&mut |place| {
                let source = Value::Tensor(place);
                if place < inner {
                    return Ok(source);
                }
                let own = memory.add(memory.read(place)?, memory.sizes(&source));
                memory.pass_on(builder, own, &source);
                places.push(own);
                Ok(Value::Tensor(own))
            })?;
        }
        Ok(places)
    }
}
