//! Walks a model's graphs, and resolves their names.

use std::path::Path;

use ahash::{AHashMap, AHashSet};
use stepwell_components::entities::Origin;
use stepwell_components::port::Port;
use stepwell_components::{Result, Tensor, ensure, error};
use stepwell_graph::ops::Identity;
use stepwell_graph::{Graph, GraphBuilder, ValueId};

use super::{OnnxNode, OnnxReader, canonical, proto, tensor};

/// Many exporters leave nodes unnamed, and their first output's name then serves.
pub(super) fn name_of(node: &proto::Node) -> &str {
    [&node.name]
        .into_iter()
        .chain(&node.outputs)
        .find(|name| !name.is_empty())
        .unwrap_or(&node.operator)
}

/// The names of one model.
pub(super) struct Reader<'m> {
    rules: &'m OnnxReader,
    opsets: AHashMap<&'m str, i64>,
    path: Option<&'m Path>,
    /// The weights of the main graph that it lists as inputs too, so that callers may give them.
    replaceable: AHashMap<&'m str, &'m proto::Declaration>,
    /// The names of each open graph, outermost first.
    scopes: Vec<AHashMap<&'m str, ValueId>>,
}

impl<'m> Reader<'m> {
    pub(super) fn new(
        rules: &'m OnnxReader,
        opsets: AHashMap<&'m str, i64>,
        path: Option<&'m Path>,
    ) -> Self {
        Self { rules, opsets, path, replaceable: AHashMap::new(), scopes: Vec::new() }
    }

    pub(super) fn read_model(mut self, graph: &'m proto::Graph) -> Result<Graph> {
        let mut builder = GraphBuilder::new();
        let weights: AHashSet<&str> =
            graph.initializers.iter().map(|weight| &weight.name[..]).collect();
        let mut inputs = Vec::new();
        for input in &graph.inputs {
            if weights.contains(&input.name[..]) {
                self.replaceable.insert(&input.name, input);
                continue;
            }
            let port = read_port(input)
                .map_err(|error| error.context(format_args!("input '{}'", input.name)))?;
            inputs.push((&input.name[..], builder.declare_input(port)));
        }
        let results = self.read_graph(&mut builder, graph, inputs)?;
        for (output, value) in graph.outputs.iter().zip(results) {
            builder.declare_output(&output.name, value, tensor::declared_dims(output))?;
        }
        Ok(builder.finish())
    }

    pub(super) fn read_tensor(&self, message: &proto::Tensor) -> Result<Tensor> {
        tensor::read(message, self.path)
    }

    /// Adds the nodes of `graph`, which may use the names of the graphs around it, and returns
    /// its outputs.
    pub(super) fn read_graph(
        &mut self,
        builder: &mut GraphBuilder,
        graph: &'m proto::Graph,
        inputs: Vec<(&'m str, ValueId)>,
    ) -> Result<Vec<ValueId>> {
        ensure!(
            graph.sparse_initializers.is_empty(),
            Unsupported,
            "sparse weights are not supported"
        );
        self.scopes.push(AHashMap::with_capacity(graph.nodes.len() + graph.initializers.len()));
        inputs.into_iter().try_for_each(|(name, value)| self.define(name, value))?;
        for weight in &graph.initializers {
            let tensor = self
                .read_tensor(weight)
                .map_err(|error| error.context(format_args!("weight '{}'", weight.name)))?;
            let value = match self.replaceable.remove(&weight.name[..]) {
                Some(input) => {
                    builder.declare_weight(&weight.name, tensor, tensor::declared_dims(input))
                }
                None => builder.constant(tensor),
            };
            builder.name(value, &weight.name[..]);
            self.define(&weight.name, value)?;
        }
        let outer = builder.set_origin(None);
        for node in &graph.nodes {
            let origin = Origin::new(name_of(node), &node.operator[..]);
            builder.set_origin(Some(origin.clone()));
            self.read_node(builder, node).map_err(|error| origin.blame(error))?;
            let value = |name: &String| self.find(name);
            builder.record_source(
                origin.0[0].clone(),
                node.inputs.iter().map(value),
                node.outputs.iter().map(value),
            );
        }
        builder.set_origin(outer);
        let outputs = graph.outputs.iter().map(|output| self.look_up(&output.name)).collect();
        self.scopes.pop();
        outputs
    }

    fn read_node(&mut self, builder: &mut GraphBuilder, node: &'m proto::Node) -> Result {
        let rule = self.rules.rule(node).expect("unknown operators were reported");
        let opset = self.opsets.get(canonical(&node.domain)).copied();
        let opset =
            opset.ok_or_else(|| error!(Format, "the model imports no version of its domain"))?;
        let input = |name: &String| (!name.is_empty()).then(|| self.look_up(name)).transpose();
        let inputs = node.inputs.iter().map(input).collect::<Result<_>>()?;
        let first_new = builder.graph().value_count();
        let mut translated = OnnxNode::new(self, builder, node, inputs, opset);
        let results = rule(&mut translated)?;
        translated.refuse_unread_attributes()?;

        for (index, name) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let mut value = *results
                .get(index)
                .ok_or_else(|| error!(Unsupported, "output {index} is not supported"))?;
            // Each name gets a value of its own, so that it can be pinned.
            if value.index() < first_new {
                value = builder.apply(Identity, &[value])?;
            }
            builder.name(value, &name[..]);
            self.define(name, value)?;
        }
        Ok(())
    }

    fn define(&mut self, name: &'m str, value: ValueId) -> Result {
        let earlier = self.scopes.last_mut().and_then(|scope| scope.insert(name, value));
        ensure!(earlier.is_none(), Format, "'{name}' is defined twice");
        Ok(())
    }

    fn find(&self, name: &str) -> Option<ValueId> {
        self.scopes.iter().rev().find_map(|scope| scope.get(name)).copied()
    }

    fn look_up(&self, name: &str) -> Result<ValueId> {
        self.find(name).ok_or_else(|| error!(Format, "'{name}' is not defined before it is used"))
    }
}

fn read_port(input: &proto::Declaration) -> Result<Port> {
    let declared = input.kind.as_ref().and_then(|kind| kind.tensor.as_ref());
    let declared = declared.ok_or_else(|| {
        error!(Unsupported, "only tensors are supported, not sequences, maps or optionals")
    })?;
    Ok(Port {
        name: input.name[..].into(),
        dtype: tensor::dtype(declared.dtype.into())?,
        dims: tensor::declared_dims(input),
    })
}
