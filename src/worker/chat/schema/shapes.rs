//! A tool's parameters, reduced to what a grammar can say of them.

use rustc_hash::FxHashSet;
use serde_json::{Map, Value};

use crate::worker::chat::parser::{Kinds, Signature};

/// A shape's place among the shapes.
pub type Id = usize;
/// The keywords that limit a string or a number.
pub type Limits = Map<String, Value>;

#[derive(Debug, Clone)]
pub enum Shape {
    /// Null, a boolean, a number or a string.
    Constant(Value),
    Number {
        is_integer: bool,
        limits: Limits,
    },
    String(Limits),
    Array(Array),
    Object(Object),
    AnyOf(Vec<Id>),
}

#[derive(Debug, Clone, Default)]
pub struct Array {
    pub first_items: Vec<Id>,
    /// `None` if no more may follow.
    pub other_items: Option<Id>,
    pub least: usize,
    pub most: Option<usize>,
}

#[derive(Debug, Clone, Default)]
pub struct Object {
    pub properties: Vec<Property>,
    /// `None` if it has no other keys.
    pub others: Option<Id>,
}

#[derive(Debug, Clone)]
pub struct Property {
    pub key: String,
    pub shape: Id,
    pub is_required: bool,
}

/// They may refer to each other in circles.
pub struct Shapes {
    pub all: Vec<Shape>,
    pub root: Id,
    pub is_strict: bool,
}

impl Shapes {
    pub const ANY: Id = 0;
    const ANY_OBJECT: Id = 1;

    /// Of a tool that takes any arguments.
    pub fn free() -> Self {
        let all = vec![
            Shape::AnyOf((1..8).collect()),
            Shape::Object(Object { others: Some(Self::ANY), ..Object::default() }),
            Shape::Array(Array { other_items: Some(Self::ANY), ..Array::default() }),
            Shape::String(Limits::new()),
            Shape::Number { is_integer: false, limits: Limits::new() },
            Shape::Constant(true.into()),
            Shape::Constant(false.into()),
            Shape::Constant(Value::Null),
        ];
        Self { all, root: Self::ANY_OBJECT, is_strict: false }
    }

    pub fn add(&mut self, shape: Shape) -> Id {
        self.all.push(shape);
        self.all.len() - 1
    }

    pub fn drop_limits(&mut self) {
        for shape in &mut self.all {
            match shape {
                Shape::String(limits) | Shape::Number { limits, .. } => limits.clear(),
                Shape::Array(array) => (array.least, array.most) = (0, None),
                _ => {}
            }
        }
    }

    /// The shapes that a value of this one may have, of which none is a choice itself.
    pub fn choices(&self, id: Id) -> Vec<Id> {
        let mut seen = FxHashSet::default();
        let mut ahead = vec![id];
        let mut choices = Vec::new();
        while let Some(id) = ahead.pop() {
            match &self.all[id] {
                _ if !seen.insert(id) => {}
                Shape::AnyOf(inner) => ahead.extend(inner.iter().rev()),
                _ => choices.push(id),
            }
        }
        choices
    }

    pub fn kinds(&self, id: Id) -> Kinds {
        self.choices(id).into_iter().map(|id| self.all[id].kind()).fold(Kinds::default(), Kinds::or)
    }

    /// What the arguments of a call may be.
    pub fn arguments(&self) -> Vec<&Object> {
        let objects = |id| self.choices(id).into_iter().filter_map(|id| self.all[id].as_object());
        let own: Vec<_> = objects(self.root).collect();
        if own.is_empty() { objects(Self::ANY_OBJECT).collect() } else { own }
    }

    /// Those that are listed at any depth.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        let properties = self.all.iter().filter_map(Shape::as_object).flat_map(|it| &it.properties);
        properties.map(|property| &property.key)
    }

    pub fn signature(&self) -> Signature {
        let mut keys: Vec<_> = self.keys().cloned().collect();
        keys.sort();
        keys.dedup();
        let mut signature = Signature { keys, ..Signature::default() };
        for object in self.arguments() {
            signature.others =
                signature.others.or(object.others.map_or_else(Kinds::default, |id| self.kinds(id)));
            for Property { key, shape, .. } in &object.properties {
                let kinds = signature.parameters.entry(key.as_bytes().into()).or_default();
                *kinds = kinds.or(self.kinds(*shape));
            }
        }
        // What one choice of arguments lists, another may take as a further key.
        for object in self.arguments() {
            let Some(others) = object.others.map(|id| self.kinds(id)) else { continue };
            let listed: FxHashSet<_> =
                object.properties.iter().map(|it| it.key.as_bytes()).collect();
            let further =
                signature.parameters.iter_mut().filter(|(key, _)| !listed.contains(&key[..]));
            further.for_each(|(_, kinds)| *kinds = kinds.or(others));
        }
        signature
    }

    /// Whether it is plain that no value has both shapes: by their types, by their constants, or by
    /// the constants of a property that both require.
    pub fn are_apart(&self, first: Id, second: Id) -> bool {
        self.all_pairs(first, second, |first, second| match (first, second) {
            (Shape::Object(first), Shape::Object(second)) => first.required().any(|own| {
                let same = second.required().find(|other| other.key == own.key);
                same.is_some_and(|other| {
                    self.all_pairs(own.shape, other.shape, Shape::is_apart_from)
                })
            }),
            _ => first.is_apart_from(second),
        })
    }

    fn all_pairs(&self, first: Id, second: Id, test: impl Fn(&Shape, &Shape) -> bool) -> bool {
        let others = self.choices(second);
        let passes = |own: Id| others.iter().all(|&other| test(&self.all[own], &self.all[other]));
        self.choices(first).into_iter().all(passes)
    }
}

impl Shape {
    pub fn kind(&self) -> Kinds {
        match self {
            Self::Constant(value) => kind_of(value),
            Self::Number { is_integer: true, .. } => Kinds::INTEGER,
            Self::Number { .. } => Kinds::NUMBER,
            Self::String(_) => Kinds::STRING,
            Self::Array(_) => Kinds::ARRAY,
            Self::Object(_) => Kinds::OBJECT,
            Self::AnyOf(_) => Kinds::ALL,
        }
    }

    fn as_object(&self) -> Option<&Object> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }

    fn is_apart_from(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Constant(Value::Number(own)), Self::Constant(Value::Number(other))) => {
                own.as_f64() != other.as_f64()
            }
            (Self::Constant(own), Self::Constant(other)) => own != other,
            _ => !self.kind().meets(other.kind()),
        }
    }
}

impl Object {
    fn required(&self) -> impl Iterator<Item = &Property> {
        self.properties.iter().filter(|property| property.is_required)
    }
}

pub fn kind_of(value: &Value) -> Kinds {
    match value {
        Value::Null => Kinds::NULL,
        Value::Bool(_) => Kinds::BOOLEAN,
        Value::Number(number) if number.is_f64() => Kinds::NUMBER,
        Value::Number(_) => Kinds::INTEGER,
        Value::String(_) => Kinds::STRING,
        Value::Array(_) => Kinds::ARRAY,
        Value::Object(_) => Kinds::OBJECT,
    }
}
