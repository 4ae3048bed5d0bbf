//! Walks a model's graphs and functions, and resolves their names.

use std::path::Path;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use stepwell_components::entities::{Name, Origin};
use stepwell_components::{Result, Tensor, ensure, error};
use stepwell_graph::ops::Identity;
use stepwell_graph::{Graph, GraphBuilder, Metadata};

use super::attributes::Named;
use super::bundle::Bundle;
use super::survey::Functions;
use super::{
    Attributes, OPSETS, OnnxNode, OnnxReader, canonical, order, ports, proto, survey, tensor,
};

/// Many exporters leave nodes unnamed, and their first output's name then serves.
pub(super) fn name_of(node: &proto::Node) -> &str {
    [&node.name]
        .into_iter()
        .chain(&node.outputs)
        .find(|name| !name.is_empty())
        .unwrap_or(&node.operator)
}

/// What the main graph, or one call of a function, can see.
#[derive(Default)]
struct Frame<'m> {
    opsets: AHashMap<&'m str, i64>,
    /// The names of each open graph, outermost first. An input that a call leaves out has no value.
    scopes: Vec<AHashMap<&'m str, Option<Bundle>>>,
    /// The attributes of the call, then the function's defaults.
    arguments: Vec<Named<'m>>,
    /// What tells the names of this call from those of others.
    prefix: String,
}

impl<'m> Frame<'m> {
    fn import(&mut self, opsets: &'m [proto::Opset]) -> Result {
        self.opsets.extend(opsets.iter().map(|opset| (canonical(&opset.domain), opset.version)));
        let (version, (first, last)) = (self.opsets.get(""), OPSETS.into_inner());
        let version = version.copied().unwrap_or(last);
        ensure!(
            OPSETS.contains(&version),
            Unsupported,
            "opset {version} is outside {first} to {last}"
        );
        Ok(())
    }

    fn full_name(&self, name: &str) -> Name {
        if self.prefix.is_empty() { name.into() } else { format!("{}{name}", self.prefix).into() }
    }

    fn define(&mut self, name: &'m str, value: Option<Bundle>) -> Result {
        let earlier = self.scopes.last_mut().and_then(|scope| scope.insert(name, value));
        ensure!(earlier.is_none(), Format, "'{name}' is defined twice");
        Ok(())
    }

    fn look_up(&self, name: &str) -> Result<Option<Bundle>> {
        let found = self.scopes.iter().rev().find_map(|scope| scope.get(name)).copied();
        found
            .or(name.is_empty().then_some(None))
            .ok_or_else(|| error!(Format, "'{name}' is not defined"))
    }

    fn result(&self, name: &str) -> Result<Bundle> {
        self.look_up(name)?.ok_or_else(|| error!(Format, "output '{name}' has no value"))
    }

    /// The attributes of `node`, with those that refer to the call's own replaced or left out.
    fn attributes(&self, node: &'m proto::Node) -> Result<Vec<Named<'m>>> {
        let mut resolved = Vec::new();
        for attribute in &node.attributes {
            if attribute.reference.is_empty() {
                resolved.push((&attribute.name[..], attribute));
            } else if let Some((_, given)) =
                self.arguments.iter().find(|(name, _)| *name == attribute.reference)
            {
                ensure!(
                    given.graph.is_none(),
                    Unsupported,
                    "passing a subgraph to a function is not supported"
                );
                resolved.push((&attribute.name, given));
            }
        }
        Ok(resolved)
    }
}

/// Reads one model.
pub(super) struct Reader<'m> {
    rules: &'m OnnxReader,
    functions: Functions<'m>,
    path: Option<&'m Path>,
    /// The inputs that have a default among the weights, until that is read.
    replaceable: AHashMap<&'m str, &'m proto::Declaration>,
    frame: Frame<'m>,
}

pub(super) fn read_model(
    rules: &OnnxReader,
    model: &proto::Model,
    path: Option<&Path>,
) -> Result<Graph> {
    let graph =
        model.graph.as_ref().ok_or_else(|| error!(Format, "not an ONNX model: it has no graph"))?;
    let (functions, mut frame, mut builder) =
        (Functions::of(model), Frame::default(), GraphBuilder::new());
    survey::check(rules, &functions, graph)?;
    frame.import(&model.opsets)?;

    let sparse = graph.sparse_initializers.iter().filter_map(|weight| weight.values.as_ref());
    let weights: AHashSet<&str> =
        graph.initializers.iter().chain(sparse).map(|weight| &weight.name[..]).collect();
    let (defaults, inputs): (Vec<_>, Vec<_>) =
        graph.inputs.iter().partition(|input| weights.contains(&input.name[..]));
    let replaceable = defaults.into_iter().map(|input| (&input.name[..], input)).collect();
    let values = ports::declare_inputs(&mut builder, &inputs)?;
    let named = inputs.iter().map(|input| &input.name[..]).zip(values);
    let mut reader = Reader { rules, functions, path, replaceable, frame };
    let results = reader.read_graph(&mut builder, graph, named)?;
    ports::declare_outputs(&mut builder, &graph.outputs, &results)?;
    let mut read = builder.finish();
    read.metadata = Arc::new(metadata(model, graph));
    Ok(read)
}

fn metadata(model: &proto::Model, graph: &proto::Graph) -> Metadata {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let properties = model.properties.iter().map(|entry| (text(&entry.key), text(&entry.value)));
    Metadata {
        name: graph.name.clone(),
        producer: text(&model.producer),
        domain: text(&model.domain),
        version: model.version,
        description: text(&model.description),
        graph_description: text(&graph.description),
        properties: properties.collect(),
    }
}

impl<'m> Reader<'m> {
    /// Reads a subgraph on `arguments`. It must give at least `least` outputs.
    pub(super) fn call(
        &mut self,
        builder: &mut GraphBuilder,
        body: &'m proto::Graph,
        arguments: &[Bundle],
        least: usize,
    ) -> Result<Vec<Bundle>> {
        let (takes, given, gives) = (body.inputs.len(), arguments.len(), body.outputs.len());
        ensure!(takes == given, Format, "its subgraph takes {takes} inputs, but is given {given}");
        ensure!(
            gives >= least,
            Format,
            "its subgraph has {gives} outputs, but needs at least {least}"
        );
        let inputs = body.inputs.iter().map(|input| &input.name[..]).zip(arguments.iter().copied());
        self.read_graph(builder, body, inputs)
    }

    /// Adds the nodes of `graph`, which may use the names of the graphs around it, and returns
    /// its outputs.
    fn read_graph(
        &mut self,
        builder: &mut GraphBuilder,
        graph: &'m proto::Graph,
        mut inputs: impl Iterator<Item = (&'m str, Bundle)>,
    ) -> Result<Vec<Bundle>> {
        self.frame
            .scopes
            .push(AHashMap::with_capacity(graph.nodes.len() + graph.initializers.len()));
        inputs.try_for_each(|(name, value)| self.frame.define(name, Some(value)))?;
        for weight in &graph.initializers {
            self.add_weight(builder, &weight.name, tensor::read(weight, self.path))?;
        }
        for weight in &graph.sparse_initializers {
            let name = weight.values.as_ref().map_or("", |values| &values.name);
            self.add_weight(builder, name, tensor::read_sparse(weight, self.path))?;
        }
        self.read_nodes(builder, &graph.nodes)?;
        let outputs = graph.outputs.iter().map(|output| self.frame.result(&output.name)).collect();
        self.frame.scopes.pop();
        outputs
    }

    fn add_weight(
        &mut self,
        builder: &mut GraphBuilder,
        name: &'m str,
        tensor: Result<Tensor>,
    ) -> Result {
        let tensor = tensor.map_err(|error| error.context(format_args!("weight '{name}'")))?;
        let value = match self.replaceable.remove(name) {
            Some(input) => {
                builder.declare_weight(name, tensor, ports::declared_dims(input.kind.as_ref()))
            }
            None => builder.constant(tensor),
        };
        builder.name(value, self.frame.full_name(name));
        self.frame.define(name, Some(value.into()))
    }

    fn read_nodes(&mut self, builder: &mut GraphBuilder, nodes: &'m [proto::Node]) -> Result {
        let outer = builder.set_origin(None);
        for node in order::sorted(nodes)? {
            let origin = Origin::new(self.frame.full_name(name_of(node)), &node.operator[..]);
            builder.set_origin(Some(origin.clone()));
            self.read_node(builder, node).map_err(|error| origin.blame(error))?;
            let value = |name: &String| Some(self.frame.look_up(name).ok()??.data);
            let (inputs, outputs) = (node.inputs.iter().map(value), node.outputs.iter().map(value));
            builder.record_source(origin.0[0].clone(), inputs, outputs);
        }
        builder.set_origin(outer);
        Ok(())
    }

    fn read_node(&mut self, builder: &mut GraphBuilder, node: &'m proto::Node) -> Result {
        let inputs =
            node.inputs.iter().map(|name| self.frame.look_up(name)).collect::<Result<_>>()?;
        let (attributes, first_new) = (self.frame.attributes(node)?, builder.graph().value_count());
        let results = match self.rules.rule(node) {
            Some(rule) => {
                let opset = self.frame.opsets.get(canonical(&node.domain)).copied();
                let opset = opset
                    .ok_or_else(|| error!(Format, "the model imports no version of its domain"))?;
                let attributes = Attributes::new(attributes, &node.outputs, opset, self.path);
                let mut translated = OnnxNode { builder, reader: self, attributes, inputs };
                let results = rule(&mut translated)?;
                translated.refuse_unread().map(|()| results)?
            }
            None => self.expand(builder, node, inputs, attributes)?,
        };

        for (index, name) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let result = results.get(index).copied();
            let mut result =
                result.ok_or_else(|| error!(Unsupported, "output {index} is not supported"))?;
            // Each name gets a value of its own, so that it can be pinned.
            if result.data.index() < first_new || builder.graph().value(result.data).is_named {
                result.data = builder.apply(Identity, &[result.data])?;
            }
            builder.name(result.data, self.frame.full_name(name));
            self.frame.define(name, Some(result))?;
        }
        Ok(())
    }

    /// Reads the body of the function that `node` calls, in its place.
    fn expand(
        &mut self,
        builder: &mut GraphBuilder,
        node: &'m proto::Node,
        inputs: Vec<Option<Bundle>>,
        mut arguments: Vec<Named<'m>>,
    ) -> Result<Vec<Bundle>> {
        let function = self.functions.called_by(node).expect("unknown operators were reported");
        let (takes, given) = (function.inputs.len(), inputs.len());
        ensure!(given <= takes, Format, "its function takes {takes} inputs, but is given {given}");
        arguments.extend(function.defaults.iter().map(|default| (&default.name[..], default)));
        let (opsets, prefix) =
            (self.frame.opsets.clone(), format!("{}/", self.frame.full_name(name_of(node))));
        let mut frame = Frame { opsets, scopes: vec![AHashMap::new()], arguments, prefix };
        frame.import(&function.opsets)?;
        for (index, name) in function.inputs.iter().enumerate() {
            frame.define(name, inputs.get(index).copied().flatten())?;
        }

        let caller = std::mem::replace(&mut self.frame, frame);
        self.read_nodes(builder, &function.nodes)?;
        let frame = std::mem::replace(&mut self.frame, caller);
        function.outputs.iter().map(|name| frame.result(name)).collect()
    }
}
