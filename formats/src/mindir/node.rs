//! One node, as a primitive's rule sees it.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::rc::Rc;

use stepwell_components::{DType, Result, bail, ensure, error};
use stepwell_graph::ValueId;
use stepwell_graph::compose::{Composer, Expr};

use super::decode::{self, Declared};
use super::memory::{Memory, Place};
use super::proto;
use super::value::{Number, Value};

/// Where a node has an operand or a setting: at a position among its inputs, in an attribute of
/// its primitive, or as a pair of those, in whichever the file has.
///
/// Classic primitives keep their settings in attributes, and function-style ones as inputs.
#[derive(Clone, Copy, Debug)]
pub struct Key(Option<usize>, Option<&'static str>);

impl From<usize> for Key {
    fn from(position: usize) -> Self {
        Self(Some(position), None)
    }
}

impl From<&'static str> for Key {
    fn from(name: &'static str) -> Self {
        Self(None, Some(name))
    }
}

impl From<(usize, &'static str)> for Key {
    fn from((position, name): (usize, &'static str)) -> Self {
        Self(Some(position), Some(name))
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(_, Some(name)) => write!(f, "'{name}'"),
            Self(position, None) => write!(f, "input {}", position.unwrap_or(0)),
        }
    }
}

/// A node of a MindIR model, and the graph that its rule adds to.
///
/// The rule's results are cast to the types that the file declares for them.
pub struct MindirNode<'c> {
    /// The graph so far.
    pub graph: &'c Composer,
    memory: &'c Memory,
    primitive: &'c proto::Primitive,
    operands: &'c [Value],
    declared: &'c Declared,
    writes: RefCell<Vec<(Place, ValueId)>>,
}

impl<'c> MindirNode<'c> {
    pub(super) fn new(
        graph: &'c Composer,
        memory: &'c Memory,
        primitive: &'c proto::Primitive,
        operands: &'c [Value],
        declared: &'c Declared,
    ) -> Self {
        Self { graph, memory, primitive, operands, declared, writes: RefCell::default() }
    }

    pub(super) fn into_writes(self) -> Vec<(Place, ValueId)> {
        self.writes.into_inner()
    }

    pub(super) fn declared(&self, result: usize) -> Option<&'c Declared> {
        match self.declared {
            Declared::Tuple(items) => items.get(result),
            declared => (result == 0).then_some(declared),
        }
    }

    fn find(&self, key: impl Into<Key>) -> Result<Value> {
        let Key(position, name) = key.into();
        if let Some(operand) = position.and_then(|position| self.operands.get(position)) {
            return Ok(operand.clone());
        }
        let attributes = &self.primitive.attributes;
        let found = attributes.iter().find(|attribute| Some(&attribute.name[..]) == name);
        let mut keep = |_: &_| Ok(Value::Unusable("a tensor is used as a setting".into()));
        found.map_or(Ok(Value::None), |attribute| decode::value(attribute, &mut keep))
    }

    /// Reads what is at `key`, and names it in any error.
    fn read<T>(&self, key: impl Into<Key>, read: impl FnOnce(&Value) -> Result<T>) -> Result<T> {
        let key = key.into();
        self.find(key).and_then(|value| read(&value)).map_err(|error| error.context(key))
    }

    /// The name of the primitive.
    pub fn operator(&self) -> &'c str {
        &self.primitive.operator
    }

    /// Whether an optional operand or setting is given.
    pub fn has(&self, key: impl Into<Key>) -> bool {
        !matches!(self.find(key), Ok(Value::None))
    }

    /// Whether an operand is a plain constant number, as opposed to a tensor.
    pub fn is_number(&self, key: impl Into<Key>) -> bool {
        matches!(self.find(key), Ok(Value::Number(_)))
    }

    /// The number of tensors in the tuple that it gives.
    pub fn result_count(&self) -> Result<usize> {
        match self.declared {
            Declared::Tuple(items) => Ok(items.len()),
            _ => bail!(Unsupported, "a number of results that is open is not supported"),
        }
    }

    /// The type of the first result.
    pub fn dtype(&self) -> Result<DType> {
        match self.declared(0) {
            Some(&Declared::Tensor(dtype, _)) => Ok(dtype),
            _ => bail!(Format, "the type of its result is not declared"),
        }
    }

    fn lower(&self, value: &Value, dtype: Option<DType>) -> Result<Expr<'c>> {
        let dtype =
            dtype.or(if let Value::Number(number) = value { Some(number.dtype()) } else { None });
        let lower = |builder: &mut _| {
            self.memory.lower(builder, &self.memory.writes, value, dtype.unwrap_or(DType::F32))
        };
        let tensor = self.graph.value(self.graph.with_builder(lower)?);
        Ok(dtype.map_or(tensor, |dtype| tensor.cast(dtype)))
    }

    /// A tensor or a number, in its own type.
    pub fn tensor(&self, key: impl Into<Key>) -> Result<Expr<'c>> {
        self.read(key, |value| self.lower(value, None))
    }

    /// A tensor or a number, as `dtype`.
    pub fn tensor_as(&self, key: impl Into<Key>, dtype: DType) -> Result<Expr<'c>> {
        self.read(key, |value| self.lower(value, Some(dtype)))
    }

    /// A tensor or a number, in the type of the result.
    pub fn operand(&self, key: impl Into<Key>) -> Result<Expr<'c>> {
        self.tensor_as(key, self.dtype()?)
    }

    /// The same for one that may be left out.
    pub fn optional(&self, key: impl Into<Key>) -> Result<Option<Expr<'c>>> {
        let key = key.into();
        self.has(key).then(|| self.operand(key)).transpose()
    }

    /// The first `N` inputs, in the type of the result.
    pub fn operands<const N: usize>(&self) -> Result<[Expr<'c>; N]> {
        let operands = (0..N).map(|position| self.operand(position)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|position| operands[position]))
    }

    /// One value in the type of the result, with rank 0 even if the file gives it an axis.
    pub fn scalar(&self, key: impl Into<Key>) -> Result<Expr<'c>> {
        let key = key.into();
        let (operand, is_scalar) = (self.operand(key)?, self.rank(key).is_ok_and(|rank| rank == 0));
        Ok(if is_scalar { operand } else { operand.reshape([0; 0]) })
    }

    /// The tensors of a tuple, in the type of the result.
    pub fn tensors(&self, key: impl Into<Key>) -> Result<Vec<Expr<'c>>> {
        self.read(key, |value| match value.as_tuple() {
            Some(items @ [_, ..]) => {
                items.iter().map(|item| self.lower(item, self.dtype().ok())).collect()
            }
            _ => value.refuse("a tuple of tensors"),
        })
    }

    /// A tensor, or the items of a tuple along a new first axis.
    pub fn stacked(&self, key: impl Into<Key>) -> Result<Expr<'c>> {
        let key = key.into();
        match self.find(key)?.as_tuple() {
            Some(_) => {
                let items: Vec<_> =
                    self.tensors(key)?.iter().map(|item| item.unsqueeze(0)).collect();
                Ok(self.graph.concat(0, &items))
            }
            None => self.tensor(key),
        }
    }

    /// Integers that may be known only when the model runs, such as a shape, as a vector of `i64`.
    pub fn list(&self, key: impl Into<Key>) -> Result<Expr<'c>> {
        let key = key.into();
        if let Ok(known) = self.ints(key) {
            return Ok(self.graph.list(&known[..]));
        }
        self.read(key, |value| {
            let items = value.as_tuple().unwrap_or(std::slice::from_ref(value));
            let parts = items.iter().map(|item| Ok(self.lower(item, Some(DType::I64))?.flatten()));
            Ok(self.graph.concat(0, &parts.collect::<Result<Vec<_>>>()?))
        })
    }

    /// The number of items in a tuple or a vector.
    pub fn length(&self, key: impl Into<Key>) -> Result<usize> {
        self.read(key, |value| match (value.as_tuple(), self.memory.sizes(value).as_deref()) {
            (Some(items), _) => Ok(items.len()),
            (_, Some(&[size @ 0..=64])) => Ok(size as usize),
            _ => value.refuse("a list of known length"),
        })
    }

    fn numbers(&self, value: &Value, numbers: &mut Vec<Number>) -> Result {
        let constant = |place| {
            let id = self.memory.read(place).ok()?;
            self.graph.with_builder(|builder| builder.graph().constant(id).cloned())
        };
        match *value {
            Value::Number(number) => numbers.push(number),
            Value::Tensor(place)
                if let Some(tensor) =
                    constant(place).filter(|tensor| tensor.bytes().len() <= 512) =>
            {
                match tensor.integers() {
                    Ok(ints) => numbers.extend(ints.into_iter().map(Number::Int)),
                    Err(_) => {
                        numbers.extend(tensor.view().to_f64()?.into_iter().map(Number::Float))
                    }
                }
            }
            _ => match value.as_tuple() {
                Some(items) => items.iter().try_for_each(|item| self.numbers(item, numbers))?,
                None => return value.refuse("a constant"),
            },
        }
        Ok(())
    }

    fn constants<T>(&self, key: Key, convert: impl Fn(Number) -> Result<T>) -> Result<Vec<T>> {
        self.read(key, |value| {
            let mut numbers = Vec::new();
            self.numbers(value, &mut numbers)?;
            numbers.into_iter().map(convert).collect()
        })
    }

    /// The integers of a constant number, tensor or tuple, however it nests.
    pub fn ints(&self, key: impl Into<Key>) -> Result<Vec<i64>> {
        self.constants(key.into(), |number| match number {
            Number::Bool(flag) => Ok(flag.into()),
            Number::Int(int) => Ok(int),
            Number::Float(float) => bail!(Format, "expected an integer, got {float}"),
        })
    }

    /// The same for numbers of any type.
    pub fn floats(&self, key: impl Into<Key>) -> Result<Vec<f64>> {
        self.constants(key.into(), |number| Ok(number.tensor(DType::F64).view().to_f64()?[0]))
    }

    /// A constant integer.
    pub fn int(&self, key: impl Into<Key>) -> Result<i64> {
        let key = key.into();
        only(key, self.ints(key)?)
    }

    /// A constant number.
    pub fn float(&self, key: impl Into<Key>) -> Result<f64> {
        let key = key.into();
        only(key, self.floats(key)?)
    }

    /// A constant number, or `default` if it is left out.
    pub fn float_or(&self, key: impl Into<Key>, default: f64) -> Result<f64> {
        let key = key.into();
        if self.has(key) { self.float(key) } else { Ok(default) }
    }

    /// A constant that stands for yes or no. One that is left out is no.
    pub fn flag(&self, key: impl Into<Key>) -> Result<bool> {
        Ok(self.float_or(key, 0.0)? != 0.0)
    }

    /// Which of `options` a setting is. A file has its name in either case, or its position among
    /// them. One that is left out is the first.
    pub fn option(&self, key: impl Into<Key>, options: &[&'static str]) -> Result<&'static str> {
        self.read(key, |value| {
            let (found, given) = match value {
                Value::None => (options.first(), String::new()),
                Value::Text(text) => (
                    options.iter().find(|option| option.eq_ignore_ascii_case(text)),
                    text.to_string(),
                ),
                &Value::Number(Number::Int(int)) => {
                    (usize::try_from(int).ok().and_then(|at| options.get(at)), int.to_string())
                }
                other => return other.refuse("a name"),
            };
            found.copied().ok_or_else(|| error!(Unsupported, "{given} is not supported"))
        })
    }

    /// The name and the settings of the function on shapes that the primitive stands for.
    pub(super) fn functor(&self) -> Result<(Rc<str>, Vec<i64>)> {
        let int = |setting: &Value| match *setting {
            Value::Number(Number::Int(int)) => Some(int),
            Value::Number(Number::Bool(flag)) => Some(flag.into()),
            _ => None,
        };
        self.read("functor", |value| match value.as_tuple() {
            Some([Value::Text(name), settings @ ..]) => {
                Ok((Rc::clone(name), settings.iter().filter_map(int).collect()))
            }
            _ => value.refuse("a function on shapes"),
        })
    }

    /// The sizes that the file declares for an operand, with -1 for an open one.
    pub fn sizes(&self, key: impl Into<Key>) -> Result<Rc<[i64]>> {
        self.read(key, |value| self.memory.sizes(value).ok_or_else(open_rank))
    }

    /// The same for the first result.
    pub fn result_sizes(&self) -> Result<Rc<[i64]>> {
        match self.declared(0) {
            Some(Declared::Tensor(_, Some(sizes))) => Ok(Rc::clone(sizes)),
            _ => Err(open_rank()),
        }
    }

    /// The number of axes of an operand.
    pub fn rank(&self, key: impl Into<Key>) -> Result<i64> {
        Ok(self.sizes(key)?.len() as i64)
    }

    /// The shape of an operand, as a constant if the file declares all of it.
    pub fn shape(&self, key: impl Into<Key>) -> Result<Expr<'c>> {
        let key = key.into();
        match self.sizes(key) {
            Ok(sizes) if !sizes.contains(&-1) => Ok(self.graph.list(&sizes[..])),
            _ => Ok(self.tensor(key)?.shape()),
        }
    }

    /// Replaces the contents of the tensor that is input number `position`, and returns them.
    pub fn write(&self, position: usize, value: Expr<'c>) -> Result<Expr<'c>> {
        self.read(position, |target| {
            let &Value::Tensor(place) = target else { return target.refuse("a tensor to change") };
            let value = value.cast(self.lower(target, None)?.dtype());
            self.writes.borrow_mut().push((place, value.id()));
            Ok(value)
        })
    }
}

fn only<T: Copy>(key: Key, values: Vec<T>) -> Result<T> {
    ensure!(values.len() == 1, Format, "{key}: expected one number, got {}", values.len());
    Ok(values[0])
}

fn open_rank() -> stepwell_components::Error {
    error!(Unsupported, "a tensor of open rank is not supported here")
}
