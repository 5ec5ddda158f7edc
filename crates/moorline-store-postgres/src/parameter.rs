//! Copies a statement's borrowed parameters, so that it can run in a Tokio task of its own.

use tokio_postgres::types::ToSql;

pub(crate) type Parameters<'a> = &'a [&'a dyn Parameter];
pub(crate) type OwnedParameter = Box<dyn ToSql + Send + Sync>;

pub(crate) trait Parameter: Sync {
    fn boxed(&self) -> OwnedParameter;
}

impl<T: Value + Sync> Parameter for T {
    fn boxed(&self) -> OwnedParameter {
        Box::new(self.copy())
    }
}

/// Like `ToOwned`, but it also copies what an option or a list borrows.
trait Value {
    type Copy: ToSql + Send + Sync + 'static;

    fn copy(&self) -> Self::Copy;
}

macro_rules! plain_values {
    ($($type:ty),*) => {$(
        impl Value for $type {
            type Copy = <Self as ToOwned>::Owned;

            fn copy(&self) -> Self::Copy {
                self.to_owned()
            }
        }
    )*};
}

plain_values!(bool, i64, f64, str, String, [u8], Vec<u8>);

impl<T: Value + ?Sized> Value for &T {
    type Copy = T::Copy;

    fn copy(&self) -> Self::Copy {
        T::copy(self)
    }
}

impl<T: Value> Value for Option<T> {
    type Copy = Option<T::Copy>;

    fn copy(&self) -> Self::Copy {
        self.as_ref().map(T::copy)
    }
}

impl<T: Value> Value for Vec<T> {
    type Copy = Vec<T::Copy>;

    fn copy(&self) -> Self::Copy {
        self.iter().map(T::copy).collect()
    }
}
