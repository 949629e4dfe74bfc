//! Opening a shared library, and finding the functions that the linker would have bound.

use std::error::Error;
use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::libc;

/// An open library. It is never closed, because libibverbs loads providers that point back into it.
pub(super) struct SharedLibrary {
    file: &'static str,
    handle: *mut c_void,
}

impl SharedLibrary {
    pub(super) fn open(file: &'static str) -> Result<Self, String> {
        // A preloaded layer finds the function that it hides by `RTLD_NEXT`, which sees only global libraries.
        // SAFETY: rdma-core's initialisers have no preconditions, and its finalisers run only at exit.
        match unsafe { Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL) } {
            Ok(library) => Ok(Self { file, handle: library.into_raw() }),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// The function with this name and version, or the one that `LD_PRELOAD` puts in its place.
    pub(super) fn function(&self, name: &CStr, version: &CStr) -> Result<NonNull<c_void>, String> {
        let own = NonNull::new(self.versioned(name, version)).ok_or_else(|| {
            format!(
                "{} is too old: it lacks {}@{}",
                self.file,
                name.to_string_lossy(),
                version.to_string_lossy()
            )
        })?;
        // A preloaded function has no version, so only a search without one finds it. That search ends at
        // the library's own default if nothing is preloaded, and the default may have another ABI.
        // SAFETY: the handles are valid, and the name is a C string.
        let (first, default) = unsafe {
            (libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()), libc::dlsym(self.handle, name.as_ptr()))
        };
        Ok(NonNull::new(first).filter(|_| first != default).unwrap_or(own))
    }

    #[cfg(target_env = "gnu")]
    fn versioned(&self, name: &CStr, version: &CStr) -> *mut c_void {
        // SAFETY: the library is open, and both are C strings.
        unsafe { libc::dlvsym(self.handle, name.as_ptr(), version.as_ptr()) }
    }

    /// musl's loader knows only the default version of a symbol.
    #[cfg(not(target_env = "gnu"))]
    fn versioned(&self, name: &CStr, _: &CStr) -> *mut c_void {
        // SAFETY: the library is open, and the name is a C string.
        unsafe { libc::dlsym(self.handle, name.as_ptr()) }
    }
}
