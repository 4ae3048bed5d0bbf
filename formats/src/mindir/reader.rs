//! Reads a model: its weights and inputs, the nodes of each function, and its outputs.

use std::path::Path;

use ahash::{AHashMap, AHashSet};
use stepwell_components::entities::Origin;
use stepwell_components::port::{Dim, Port};
use stepwell_components::{Result, bail, ensure, error};
use stepwell_graph::ops::Identity;
use stepwell_graph::{Graph, GraphBuilder, ValueId};

use super::decode::{self, Declared};
use super::memory::{Memory, Place, Sizes};
use super::program::{Action, Program};
use super::value::{Kind, Value};
use super::{MindirReader, proto};

/// Functions are inlined, which a small file could make take for ever. The reader stops after this
/// much work, and so much more for each node of the file. A unit is about a node read or added.
const BASE_WORK: usize = 200_000;
const WORK_PER_NODE: usize = 100;

/// How a function ends.
pub(super) enum Ending {
    Return(Value),
    /// With a call of this closure on these arguments.
    Jump(Value, Vec<Value>),
    Raise,
}

pub(super) struct Reader<'m> {
    pub rules: &'m MindirReader,
    pub program: &'m Program<'m>,
    pub memory: Memory,
    /// The number of branches, loops and calls around the current node.
    pub depth: usize,
    /// The functions, weights and constants, which any function may use.
    globals: AHashMap<&'m str, Value>,
    /// The functions that wait for a call to return.
    callers: Vec<usize>,
    work_left: usize,
}

/// The name of a node in errors, profiles and pins.
pub(super) fn name_of(node: &proto::Node) -> &str {
    if node.scoped_name.is_empty() { &node.output } else { &node.scoped_name }
}

/// Most names start with that of their function.
fn local_name(name: &str) -> &str {
    name.split_once(':').map_or(name, |(_, local)| local)
}

impl<'m> Reader<'m> {
    pub fn read(
        rules: &'m MindirReader,
        program: &'m Program<'m>,
        path: Option<&Path>,
    ) -> Result<Graph> {
        let nodes: usize = program.functions.iter().map(|function| function.nodes.len()).sum();
        let mut reader = Self {
            rules,
            program,
            memory: Memory::default(),
            depth: 0,
            globals: AHashMap::new(),
            callers: Vec::new(),
            work_left: BASE_WORK + WORK_PER_NODE * nodes,
        };
        let (mut builder, mut names) = (GraphBuilder::new(), AHashSet::new());
        let weights = reader.read_weights(&mut builder, &mut names, path)?;
        let inputs = reader.read_inputs(&mut builder, &mut names)?;
        reader.read_constants(&mut builder, path)?;
        let result = reader.call(&mut builder, &Value::group(Kind::Closure(0), inputs)?, &[])?;

        builder.set_origin(None);
        let mut trains = false;
        for (weight, place) in weights {
            let last = reader.memory.read(place)?;
            if last != weight {
                builder.update(weight, last)?;
                trains = true;
            }
        }
        reader.declare_outputs(&mut builder, &result, trains)?;
        Ok(builder.finish())
    }

    pub fn spend(&mut self, work: usize) -> Result {
        let left = self.work_left.checked_sub(work);
        self.work_left = left.ok_or_else(|| {
            error!(
                Unsupported,
                "with its functions inlined, the model is over {WORK_PER_NODE} times its size"
            )
        })?;
        Ok(())
    }

    fn read_weights(
        &mut self,
        builder: &mut GraphBuilder,
        names: &mut AHashSet<String>,
        path: Option<&Path>,
    ) -> Result<Vec<(ValueId, Place)>> {
        let mut weights = Vec::new();
        for parameter in &self.program.functions[0].graph.parameters {
            let name =
                if parameter.key.is_empty() { local_name(&parameter.name) } else { &parameter.key };
            ensure!(names.insert(name.into()), Format, "two weights are called '{name}'");
            let tensor = decode::tensor(parameter, path)
                .map_err(|error| error.context(format_args!("weight '{name}'")))?;
            let weight = builder.weight(name, tensor);
            let place = self.memory.add(weight, Some(parameter.dims[..].into()));
            self.globals.insert(&parameter.name, Value::Tensor(place));
            weights.push((weight, place));
        }
        Ok(weights)
    }

    fn read_inputs(
        &mut self,
        builder: &mut GraphBuilder,
        names: &mut AHashSet<String>,
    ) -> Result<Vec<Value>> {
        let mut inputs = Vec::new();
        for (position, input) in self.program.functions[0].graph.inputs.iter().enumerate() {
            let mut name = local_name(&input.name).to_owned();
            while !names.insert(name.clone()) {
                name += &format!("_{position}");
            }
            let declared = match (&input.tensors[..], &input.other) {
                ([tensor], _) => Declared::of_tensor(tensor),
                (_, Some(other)) => Declared::of(other),
                _ => Ok(Declared::Other),
            };
            let Declared::Tensor(dtype, sizes) =
                declared.map_err(|error| error.context(format_args!("input '{name}'")))?
            else {
                bail!(Unsupported, "input '{name}' is neither a tensor nor a number")
            };
            let open = |axis| match axis {
                0 => "batch".into(),
                _ => format!("{name}_{axis}")[..].into(),
            };
            let value = builder.declare_input(Port::new(&name[..], dtype, dims(&sizes, open)));
            inputs.push(Value::Tensor(self.memory.add(value, sizes)));
        }
        Ok(inputs)
    }

    fn read_constants(&mut self, builder: &mut GraphBuilder, path: Option<&Path>) -> Result {
        for (number, function) in self.program.functions.iter().enumerate() {
            self.globals
                .insert(&function.graph.name, Value::group(Kind::Closure(number), Vec::new())?);
            for (node, _) in
                function.nodes.iter().filter(|(_, action)| matches!(action, Action::Constant))
            {
                let mut keep = |tensor: &proto::Tensor| {
                    let constant = builder.constant(decode::tensor(tensor, path)?);
                    Ok(Value::Tensor(self.memory.add(constant, Some(tensor.dims[..].into()))))
                };
                let attribute =
                    node.attributes.first().ok_or_else(|| error!(Format, "it has no value"));
                let value = attribute.and_then(|attribute| decode::value(attribute, &mut keep));
                let value = value.map_err(|error| error.in_node(&node.output, "Constant"))?;
                let earlier = self.globals.insert(&node.output, value);
                ensure!(earlier.is_none(), Format, "'{}' is defined twice", node.output);
            }
        }
        Ok(())
    }

    /// Tuples are flattened. The first result of a training step is its loss, if it is one float.
    fn declare_outputs(
        &mut self,
        builder: &mut GraphBuilder,
        result: &Value,
        trains: bool,
    ) -> Result {
        let (mut pending, mut position) = (vec![result], 0);
        while let Some(value) = pending.pop() {
            if let Some(items) = value.as_tuple() {
                pending.extend(items.iter().rev());
            } else if !matches!(value, Value::None | Value::Token) {
                let (dtype, sizes) =
                    (self.memory.dtype(builder, value, value), self.memory.sizes(value));
                let mut output = self.memory.lower(builder, &self.memory.writes, value, dtype)?;
                let mut name = format!("output_{position}");
                if trains && position == 0 && dtype.is_float() && sizes.as_deref() == Some(&[]) {
                    (name, output) = ("loss".into(), builder.apply(Identity, &[output])?);
                    builder.name(output, &name[..]);
                }
                builder.declare_output(&name, output, dims(&sizes, |_| Dim::Any))?;
                position += 1;
            }
        }
        Ok(())
    }

    /// Adds the nodes of a function, up to the call that it ends with.
    pub fn evaluate(
        &mut self,
        builder: &mut GraphBuilder,
        number: usize,
        arguments: &Value,
    ) -> Result<Ending> {
        let function = &self.program.functions[number];
        let (name, inputs) = (&function.graph.name, &function.graph.inputs);
        ensure!(
            !self.callers.contains(&number),
            Unsupported,
            "function '{name}' is recursive, and only the recursion of a `while` loop is supported"
        );
        let arguments = arguments.as_tuple().unwrap_or_default();
        let (wanted, given) = (inputs.len(), arguments.len());
        ensure!(
            wanted == given,
            Format,
            "function '{name}' takes {wanted} arguments, but gets {given}"
        );
        self.spend(1 + given + function.cost)?;
        let mut locals: AHashMap<&str, Value> =
            inputs.iter().map(|input| &input.name[..]).zip(arguments.iter().cloned()).collect();

        for (position, &(node, action)) in function.nodes.iter().enumerate() {
            let operator = match action {
                Action::Constant => continue,
                Action::Primitive(primitive) => &primitive.operator[..],
                Action::Call(_) => "call",
            };
            let origin = Origin::new(name_of(node), operator);
            builder.set_origin(Some(origin.clone()));
            let blame = |error| origin.blame(error);
            let operands = node.inputs.iter().map(|name| self.look_up(&locals, name));
            let operands = operands.collect::<Result<Vec<_>>>().map_err(blame)?;
            let value = match action {
                Action::Call(callee) => {
                    let callee = self.look_up(&locals, callee).map_err(blame)?;
                    if function.tail == Some(position) {
                        return Ok(Ending::Jump(callee, operands));
                    }
                    self.callers.push(number);
                    let result = self.call(builder, &callee, &operands);
                    self.callers.pop();
                    result
                }
                Action::Primitive(primitive) => self.apply(builder, node, primitive, &operands),
                Action::Constant => continue,
            };
            let earlier = locals.insert(&node.output, value.map_err(blame)?);
            ensure!(earlier.is_none(), Format, "'{}' is defined twice", node.output);
            if operator == "raise" {
                return Ok(Ending::Raise);
            }
        }
        self.look_up(&locals, function.result).map(Ending::Return)
    }

    fn look_up(&self, locals: &AHashMap<&str, Value>, name: &str) -> Result<Value> {
        let found = locals.get(name).or_else(|| self.globals.get(name));
        found.cloned().ok_or_else(|| error!(Format, "'{name}' is not defined before it is used"))
    }
}

fn dims(sizes: &Sizes, open: impl Fn(usize) -> Dim) -> Option<Vec<Dim>> {
    let dim = |(axis, &size)| usize::try_from(size).map_or_else(|_| open(axis), Dim::Fixed);
    Some(sizes.as_ref()?.iter().enumerate().map(dim).collect())
}
