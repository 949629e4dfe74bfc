//! The macros that declare C's types, constants and functions.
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

            bitflags::bitflags! {
                impl $set: u32 {
                    $(const $flag = $bits;)*
                }
            }
        )*
    };
}

/// For each library, a module with its functions, which call through one table, and the ways to fill that table.
macro_rules! functions {
    ($(mod $module:ident in $file:literal {
        $($version:literal fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
    })*) => {$(
        pub(super) mod $module {
            use std::mem::transmute;
            use std::sync::OnceLock;

            use super::*;

            pub(in crate::sys) struct Table {
                $($name: unsafe extern "C" fn($($type),*) $(-> $result)?),*
            }

            pub(in crate::sys) static TABLE: OnceLock<Table> = OnceLock::new();

            impl Table {
                /// The library's functions, as the linker has bound them.
                #[cfg(feature = "rdma-sys")]
                pub(in crate::sys) fn of_library() -> Result<Self, String> {
                    Ok(Self {$($name: {
                        let address = crate::sys::linked::$name as *const ();
                        // SAFETY: it is that C function, which `rdma-sys` declares with structs of its own.
                        unsafe { transmute::<*const (), unsafe extern "C" fn($($type),*) $(-> $result)?>(address) }
                    }),*})
                }

                /// Loads the library, or says why it cannot.
                #[cfg(not(feature = "rdma-sys"))]
                pub(in crate::sys) fn of_library() -> Result<Self, String> {
                    let library = crate::sys::loader::SharedLibrary::open($file)?;
                    Ok(Self {$($name: {
                        let name = std::ffi::CString::new(stringify!($name)).expect("an identifier has no NUL");
                        let address = library.function(&name, $version)?.as_ptr();
                        // SAFETY: that version of the function has this type, and stays loaded.
                        unsafe { transmute::<*mut c_void, unsafe extern "C" fn($($type),*) $(-> $result)?>(address) }
                    }),*})
                }

                #[cfg(feature = "sim")]
                pub(in crate::sys) const SIMULATED: Self = Self { $($name: crate::sys::sim::abi::$name),* };
            }

            $(
                #[inline]
                pub(crate) unsafe fn $name($($argument: $type),*) $(-> $result)? {
                    let table = TABLE.get().expect("a call that needs no handle loads the library first");
                    // SAFETY: the caller keeps the C function's contract.
                    unsafe { (table.$name)($($argument),*) }
                }
            )*
        }
    )*};
}

pub(super) use {constants, functions, types};
