//! A model's inputs and outputs.

use stepwell_components::port::{Dim, Form, Port};
use stepwell_components::{Result, bail};
use stepwell_graph::GraphBuilder;

use super::bundle::Bundle;
use super::{proto, tensor};

/// The form of a declared type, and the type of the tensors in it.
fn unwrap(declared: Option<&proto::Type>) -> Option<(Form, &proto::TensorType)> {
    fn inner(wrapper: &Option<Box<proto::Container>>) -> Option<&proto::Type> {
        wrapper.as_ref()?.element.as_ref()
    }
    let content = inner(&declared?.optional);
    let item = inner(&content.or(declared)?.sequence);
    let form = Form::new(item.is_some(), content.is_some());
    Some((form, item.or(content).or(declared)?.tensor.as_ref()?))
}

pub(super) fn port(name: &str, declared: Option<&proto::Type>) -> Result<Port> {
    let Some((form, tensor)) = unwrap(declared) else {
        bail!(Unsupported, "maps, sparse tensors and nested sequences are not supported")
    };
    let dtype = tensor::dtype(tensor.dtype.into())?;
    Ok(Port { name: name.into(), dtype, dims: declared_dims(declared), form })
}

/// The declared shape of a plain tensor. Exporters write an open size as nothing, -1 or `?`.
pub(super) fn declared_dims(declared: Option<&proto::Type>) -> Option<Vec<Dim>> {
    let dim = |dim: &proto::Dimension| match (dim.size.map(usize::try_from), &dim.name[..]) {
        (Some(Ok(size)), _) => Dim::Fixed(size),
        (_, "" | "?") => Dim::Any,
        (_, name) => name.into(),
    };
    Some(declared?.tensor.as_ref()?.shape.as_ref()?.dims.iter().map(dim).collect())
}

/// Declares `inputs`, and after them their other parts.
pub(super) fn declare_inputs(
    builder: &mut GraphBuilder,
    inputs: &[&proto::Declaration],
) -> Result<Vec<Bundle>> {
    let read = |input: &&proto::Declaration| {
        port(&input.name, input.kind.as_ref())
            .map_err(|error| error.context(format_args!("input '{}'", input.name)))
    };
    let ports = inputs.iter().map(read).collect::<Result<Vec<_>>>()?;
    let firsts: Vec<_> = ports.iter().map(|port| builder.declare_input(port.clone())).collect();
    let complete = |(port, first): (&Port, _)| {
        let others = port.parts().map(|part| builder.declare_input(part));
        Bundle::assemble(port.form, &mut [first].into_iter().chain(others))
    };
    Ok(ports.iter().zip(firsts).map(complete).collect())
}

/// Declares `outputs`, and after them their other parts.
pub(super) fn declare_outputs(
    builder: &mut GraphBuilder,
    outputs: &[proto::Declaration],
    results: &[Bundle],
) -> Result {
    let mut others = Vec::new();
    for (output, result) in outputs.iter().zip(results) {
        let declared = output.kind.as_ref();
        let is_optional = unwrap(declared).map_or(result.form(), |(form, _)| form).is_optional();
        let result = result.to(builder, Form::new(result.shapes.is_some(), is_optional))?;
        let (name, dtype) = (output.name[..].into(), builder.graph().value(result.data).dtype);
        let port = Port { name, dtype, dims: declared_dims(declared), form: result.form() };
        others.extend(port.parts().zip(Bundle::parts(&[result]).into_iter().skip(1)));
        builder.declare_port(port, result.data)?;
    }
    others.into_iter().try_for_each(|(port, value)| builder.declare_port(port, value))
}
