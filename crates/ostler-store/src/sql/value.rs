//! What goes into a query, and what comes out.

use std::borrow::Cow;

#[derive(Debug, Clone, Default)]
pub(crate) enum Value<'a> {
    #[default]
    Null,
    Number(i64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
}

impl Value<'_> {
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            _ => 0,
        }
    }
}

pub(crate) trait Bind {
    fn bind(&self) -> Value<'_>;
}

/// The tables are strict, so a value has its column's type.
pub(crate) trait FromValue {
    fn from_value(value: Value<'static>) -> Self;
}

pub(crate) trait FromRow {
    fn from_row(row: Vec<Value<'static>>) -> Self;
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::sql::Bind::bind(&$value)),*] };
}
pub(crate) use values;

macro_rules! bind {
    ($($type:ty => |$it:ident| $value:expr;)*) => {$(
        impl Bind for $type {
            fn bind(&self) -> Value<'_> {
                let $it = self;
                $value
            }
        }
    )*};
}

bind! {
    str => |text| Value::Text(text.into());
    String => |text| Value::Text(text.into());
    Cow<'_, str> => |text| Value::Text((**text).into());
    Vec<u8> => |bytes| Value::Bytes(bytes.into());
    [u8; 32] => |bytes| Value::Bytes(bytes[..].into());
    u64 => |number| Value::Number((*number).try_into().unwrap_or(i64::MAX));
    u32 => |number| Value::Number((*number).into());
    bool => |holds| Value::Number((*holds).into());
}

impl<T: Bind + ?Sized> Bind for &T {
    fn bind(&self) -> Value<'_> {
        (**self).bind()
    }
}

impl<T: Bind> Bind for Option<T> {
    fn bind(&self) -> Value<'_> {
        self.as_ref().map_or(Value::Null, T::bind)
    }
}

macro_rules! read {
    ($($type:ty => $variant:ident($it:ident) => $value:expr;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: Value<'static>) -> Self {
                if let Value::$variant($it) = value { $value } else { Self::default() }
            }
        }
    )*};
}

read! {
    String => Text(text) => text.into();
    Vec<u8> => Bytes(bytes) => bytes.into();
    [u8; 32] => Bytes(bytes) => bytes[..].try_into().unwrap_or_default();
    u64 => Number(number) => number.max(0) as u64;
    u32 => Number(number) => number.try_into().unwrap_or(u32::MAX);
    bool => Number(number) => number != 0;
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value<'static>) -> Self {
        (!matches!(value, Value::Null)).then(|| T::from_value(value))
    }
}

impl<T: FromValue> FromRow for T {
    fn from_row(mut row: Vec<Value<'static>>) -> Self {
        T::from_value(row.pop().unwrap_or_default())
    }
}

macro_rules! tuples {
    ($(($($name:ident),*))*) => {$(
        impl<$($name: FromValue),*> FromRow for ($($name),*) {
            fn from_row(row: Vec<Value<'static>>) -> Self {
                let mut values = row.into_iter();
                ($($name::from_value(values.next().unwrap_or_default())),*)
            }
        }
    )*};
}

tuples!((A, B)(A, B, C)(A, B, C, D, E)(A, B, C, D, E, F)(A, B, C, D, E, F, G)(A, B, C, D, E, F, G, H, I, J));
