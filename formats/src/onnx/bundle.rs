//! ONNX's values as tensors of a graph. [`Form`] says what each tensor holds.

use stepwell_components::port::{Form, Port};
use stepwell_components::{Result, Value, ensure};
use stepwell_graph::{GraphBuilder, ValueId};

/// A tensor or a sequence, which may be optional.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bundle {
    /// The tensor, or the elements of a sequence.
    pub data: ValueId,
    /// Only a sequence has them.
    pub shapes: Option<ValueId>,
    /// Only an optional has it.
    pub presence: Option<ValueId>,
}

impl From<ValueId> for Bundle {
    fn from(data: ValueId) -> Self {
        Self { data, shapes: None, presence: None }
    }
}

impl Bundle {
    /// The value of `port` that has nothing in it.
    pub fn empty(builder: &mut GraphBuilder, port: &Port) -> Result<Self> {
        let value = match port.form.is_optional() {
            true => Value::Absent,
            false => Value::Sequence(Vec::new()),
        };
        let parts = port.split(&value)?;
        Ok(Self::assemble(
            port.form,
            &mut parts.into_iter().map(|(_, part)| builder.constant(part)),
        ))
    }

    /// Takes the tensors of one value of `form` from `parts`, which must have enough.
    pub fn assemble(form: Form, parts: &mut impl Iterator<Item = ValueId>) -> Self {
        let data = parts.next().expect("there is a tensor for each part");
        let shapes = form.is_sequence().then(|| parts.next()).flatten();
        Self { data, shapes, presence: form.is_optional().then(|| parts.next()).flatten() }
    }

    /// Undoes [`parts`](Self::parts) for values of the same forms as `like`.
    pub fn assemble_all(like: &[Self], parts: &mut impl Iterator<Item = ValueId>) -> Vec<Self> {
        like.iter().map(|bundle| Self::assemble(bundle.form(), parts)).collect()
    }

    /// The tensors of all `bundles`.
    pub fn parts(bundles: &[Self]) -> Vec<ValueId> {
        bundles
            .iter()
            .flat_map(|own| [Some(own.data), own.shapes, own.presence])
            .flatten()
            .collect()
    }

    pub fn form(self) -> Form {
        Form::new(self.shapes.is_some(), self.presence.is_some())
    }

    /// The value, if it is a plain tensor.
    pub fn tensor(self) -> Result<ValueId> {
        let form = self.form();
        ensure!(form == Form::Tensor, Invalid, "expected a tensor, got {form}");
        Ok(self.data)
    }

    /// This value in `form`, which may add or remove being optional.
    pub fn to(self, builder: &mut GraphBuilder, form: Form) -> Result<Self> {
        let own = self.form();
        ensure!(own.is_sequence() == form.is_sequence(), Invalid, "expected {form}, got {own}");
        match (self.presence, form.is_optional()) {
            (None, true) => Ok(Self { presence: Some(builder.scalar(true)), ..self }),
            (Some(presence), false) => builder.compose(|graph| {
                let checked = |part| {
                    let (part, presence) = (graph.value(part), graph.value(presence));
                    part.reshape(part.shape().require(presence, "an optional is empty")).id()
                };
                Ok(Self {
                    data: checked(self.data),
                    shapes: self.shapes.map(checked),
                    presence: None,
                })
            }),
            _ => Ok(self),
        }
    }

    /// The tensors of `bundles`, each in the form of its match in `like`.
    pub fn parts_like(
        builder: &mut GraphBuilder,
        bundles: &[Self],
        like: &[Self],
    ) -> Result<Vec<ValueId>> {
        let (count, expected) = (bundles.len(), like.len());
        ensure!(
            count == expected,
            Invalid,
            "one subgraph has {expected} results and the other {count}"
        );
        let convert = |(bundle, like): (&Self, &Self)| bundle.to(builder, like.form());
        Ok(Self::parts(&bundles.iter().zip(like).map(convert).collect::<Result<Vec<_>>>()?))
    }
}
