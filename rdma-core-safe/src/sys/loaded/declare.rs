//! The macro that declares C's functions.
//!
//! The layout test reads the same declarations through a macro of its own, so it can miss none.

pub(super) use crate::sys::declare::{constants, types};

/// For each library, a module with its functions, which call through a table that `load_table` fills.
macro_rules! functions {
    ($(mod $module:ident in $file:literal {
        $($version:literal fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
    })*) => {$(
        pub(super) mod $module {
            use std::ffi::CString;
            use std::sync::OnceLock;

            use super::*;
            use crate::sys::loaded::loader::SharedLibrary;

            struct Table {
                $($name: unsafe extern "C" fn($($type),*) $(-> $result)?),*
            }

            static TABLE: OnceLock<Table> = OnceLock::new();

            pub(in crate::sys::loaded) fn load_table() -> Result<(), String> {
                if TABLE.get().is_none() {
                    let library = SharedLibrary::open($file)?;
                    let table = Table {$($name: {
                        let name = CString::new(stringify!($name)).expect("an identifier has no NUL");
                        let address = library.function(&name, $version)?.as_ptr();
                        // SAFETY: that version of the function has this type, and stays loaded.
                        unsafe {
                            std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) $(-> $result)?>(address)
                        }
                    }),*};
                    // Threads that race here have found the same addresses.
                    TABLE.get_or_init(|| table);
                }
                Ok(())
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

pub(super) use functions;
