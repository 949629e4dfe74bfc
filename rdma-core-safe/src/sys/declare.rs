//! The macros that declare C's types and constants.
//!
//! The layout test reads the same declarations through macros of its own, so it can miss none.

/// A `whole` type has all of C's members. A `leading` one has only the first few, so it serves only
/// where the library allocates the object, or fills no more than those. A `trailing` one has only the
/// last few before a member named `context`.
macro_rules! types {
    ($($(#[$doc:meta])* $extent:ident $kind:ident $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        #[allow(non_camel_case_types)]
        pub(crate) $kind $name { $(pub(crate) $field: $type),* }
    )*};
}

/// Plain constants, C enums as modules of constants, and sets of flags as wrappers of their bits.
macro_rules! constants {
    (
        $(const $plain:ident = $plain_value:expr;)*
        $(enum $module:ident: $type:ty { $($case:ident = $value:expr),* $(,)? })*
        $(flags $set:ident { $($flag:ident = $bits:expr),* $(,)? })*
    ) => {
        $(pub(crate) const $plain: u32 = $plain_value;)*

        $(pub(crate) mod $module {
            pub(crate) type Type = $type;
            $(pub(crate) const $case: Type = $value;)*
        })*

        $(
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[allow(non_camel_case_types)]
            pub(crate) struct $set(pub(crate) u32);

            impl $set {
                $(pub(crate) const $flag: Self = Self($bits);)*
            }

            impl std::ops::BitOr for $set {
                type Output = Self;
                fn bitor(self, other: Self) -> Self {
                    Self(self.0 | other.0)
                }
            }

            impl std::ops::BitOrAssign for $set {
                fn bitor_assign(&mut self, other: Self) {
                    self.0 |= other.0;
                }
            }

            impl std::ops::BitAnd for $set {
                type Output = Self;
                fn bitand(self, other: Self) -> Self {
                    Self(self.0 & other.0)
                }
            }
        )*
    };
}

pub(super) use {constants, types};
