//! The library's declarations, against the installed headers and libraries, and against `rdma-sys`.
//!
//! The macros here read those declarations as the library's own do, and also turn each into a claim for
//! the C compiler. `CC` chooses that, and `RDMA_TEST_HEADERS` a directory with other headers.

#![allow(dead_code, non_camel_case_types)]

use std::ffi::CStr;
use std::io::Write;
use std::process::{Command, Stdio};

use nix::libc;
use types::*;

#[path = "../src/sys/constants.rs"]
mod constants;
#[path = "../src/sys/extended.rs"]
mod extended;
#[path = "../src/sys/functions.rs"]
mod functions;
#[path = "../src/sys/sim/constants.rs"]
mod simulated;
#[path = "../src/sys/types.rs"]
mod types;

mod declare {
    macro_rules! types {
        ($($(#[$doc:meta])* $extent:ident $kind:ident $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
            $(#[derive(Clone, Copy)] #[repr(C)] pub $kind $name { $(pub $field: $type),* })*

            pub const ALL: &[crate::Type] = &[$(crate::Type {
                name: stringify!($name),
                kind: stringify!($kind),
                extent: stringify!($extent),
                size: size_of::<$name>(),
                alignment: align_of::<$name>(),
                members: &[$(crate::Member {
                    name: stringify!($field),
                    rust_type: stringify!($type),
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                }),*],
            }),*];
        };
    }

    macro_rules! constants {
        (
            $(const $plain:ident = $plain_value:expr;)*
            $(enum $module:ident: $type:ty { $($case:ident = $value:expr),* $(,)? })*
            $(flags $set:ident { $($flag:ident = $bits:expr),* $(,)? })*
        ) => {
            pub const CONSTANTS: &[(&str, i64)] = &[
                $((stringify!($plain), $plain_value),)*
                $($((stringify!($case), $value),)*)*
                $($((stringify!($flag), $bits),)*)*
            ];
        };
    }

    macro_rules! functions {
        ($(mod $module:ident in $file:literal {
            $($version:literal fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*
        })*) => {
            $($(const _: Option<fn($($type),*) $(-> $result)?> = None;)*)*

            pub const ALL: &[crate::Function] = &[$($(crate::Function {
                file: $file,
                name: stringify!($name),
                version: $version,
                rust_type: stringify!(fn($($type),*) $(-> $result)?),
            },)*)*];
        };
    }

    pub(crate) use {constants, functions, types};
}

struct Type {
    name: &'static str,
    kind: &'static str,
    extent: &'static str,
    size: usize,
    alignment: usize,
    members: &'static [Member],
}

struct Member {
    name: &'static str,
    rust_type: &'static str,
    offset: usize,
    size: usize,
}

struct Function {
    file: &'static str,
    name: &'static str,
    version: &'static CStr,
    rust_type: &'static str,
}

/// For a type that has no name in C, a struct that holds it and the path to it there. The path to an
/// anonymous union is empty.
fn place_of_unnamed(name: &str) -> Option<(&'static str, &'static str)> {
    Some(match name {
        "ibv_async_event_element_t" => ("ibv_async_event", "element"),
        "imm_data_invalidated_rkey_union_t" => ("ibv_wc", ""),
        "bind_mw_tso_union_t" => ("ibv_send_wr", ""),
        "wr_t" => ("ibv_send_wr", "wr"),
        "rdma_t" => ("ibv_send_wr", "wr.rdma"),
        "atomic_t" => ("ibv_send_wr", "wr.atomic"),
        "ud_t" => ("ibv_send_wr", "wr.ud"),
        "qp_type_t" => ("ibv_send_wr", "qp_type"),
        "xrc_t" => ("ibv_send_wr", "qp_type.xrc"),
        "bind_mw_t" => ("ibv_send_wr", "bind_mw"),
        "tso_t" => ("ibv_send_wr", "tso"),
        "addr_union_t" => ("rdma_addr", "addr"),
        "per_transport_caps_t" => ("ibv_odp_caps", "per_transport_caps"),
        "param_t" => ("rdma_cm_event", "param"),
        _ => return None,
    })
}

/// A member's name in C. An anonymous union goes by its largest member.
fn c_member(name: &str) -> &str {
    match name {
        "imm_data_invalidated_rkey_union" => "imm_data",
        "bind_mw_tso_union" => "bind_mw",
        "src_addr_union" => "src_storage",
        "dst_addr_union" => "dst_storage",
        name => name,
    }
}

/// Spells a Rust type in C.
fn c_type(rust: &str) -> String {
    let rust = rust.split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some((_, signature)) = rust.split_once("fn(") {
        let (arguments, result) = signature.trim_end_matches('>').split_once(')').unwrap();
        let arguments: Vec<_> = arguments.split_terminator(',').map(c_type).collect();
        let result = result.strip_prefix(" -> ").map_or("void".into(), c_type);
        return format!(
            "{result} (*)({})",
            if arguments.is_empty() { "void".into() } else { arguments.join(", ") }
        );
    }
    if let Some((element, len)) = rust.trim_matches(['[', ']']).split_once(';') {
        return format!("{}[{len}]", c_type(element));
    }
    match (rust.split_once(' '), &rust[..]) {
        (Some(("*mut", target)), _) => format!("{} *", c_type(target)),
        (Some(("*const", target)), _) => format!("{} const *", c_type(target)),
        (_, "u8" | "u16" | "u32" | "u64") => format!("uint{}_t", &rust[1..]),
        (_, "usize") => "size_t".into(),
        (_, "isize") => "ssize_t".into(),
        (_, "c_uint") => "unsigned".into(),
        (_, "c_int" | "c_char" | "c_void") => rust[2..].into(),
        (_, "ibv_gid") => "union ibv_gid".into(),
        _ => format!("struct {rust}"),
    }
}

fn has_type(expression: &str, rust: &str) -> String {
    format!("__builtin_types_compatible_p(__typeof__({expression}), {})", c_type(rust))
}

fn claims_about(declared: &Type) -> Vec<String> {
    let Type { name, kind, size, alignment, .. } = declared;
    let (holder, is_anonymous) = match place_of_unnamed(name) {
        None => (format!("{kind} {name}"), false),
        Some((holder, "")) => (format!("struct {holder}"), true),
        Some((holder, path)) => (format!("__typeof__(((struct {holder} *)0)->{path})"), false),
    };
    let mut claims = Vec::new();
    let is_trailing = declared.extent == "trailing";
    if !is_anonymous && !is_trailing {
        let relation = if declared.extent == "leading" { ">=" } else { "==" };
        claims.push(format!("sizeof({holder}) {relation} {size} && _Alignof({holder}) == {alignment}"));
    }
    let start = match (is_anonymous, is_trailing) {
        (true, _) => format!("offsetof({holder}, {})", declared.members[0].name),
        (_, true) => format!("offsetof({holder}, context) - {size}"),
        _ => "0".into(),
    };
    // A name with a leading underscore only fills a gap, which the offsets around it check.
    for member in declared.members.iter().filter(|member| !member.name.starts_with('_')) {
        let (name, Member { offset, size, .. }) = (c_member(member.name), member);
        let value = format!("(({holder} *)0)->{name}");
        claims.push(format!("offsetof({holder}, {name}) == {start} + {offset} && sizeof({value}) == {size}"));
        // The kernel's big-endian `u64` is another C type than `uint64_t`.
        if place_of_unnamed(member.rust_type).is_none() && !name.ends_with("_guid") {
            claims.push(has_type(&value, member.rust_type));
        }
    }
    claims
}

/// The compiler's complaints, unless all the claims hold.
fn compile(claims: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let mut compiler = Command::new("sh")
        .args(["-c", r#"${CC:-cc} ${RDMA_TEST_HEADERS:+-I "$RDMA_TEST_HEADERS"} -fsyntax-only -x c -"#])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = compiler.stdin.take().unwrap();
    let writer = std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = compiler.wait_with_output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    writer.join().unwrap().map_err(|error| error.to_string())
}

#[test]
fn every_size_offset_type_and_constant_matches_the_headers() {
    let mut claims: Vec<_> = types::ALL.iter().chain(extended::ALL).flat_map(claims_about).collect();
    claims.extend(
        constants::CONSTANTS
            .iter()
            .chain(extended::CONSTANTS)
            .chain(simulated::CONSTANTS)
            .map(|(name, value)| format!("{name} == {value}")),
    );
    claims.extend(functions::ALL.iter().map(|each| has_type(&format!("&{}", each.name), each.rust_type)));
    // Flushes came with rdma-core 45, so only newer headers can confirm their declarations.
    if compile(&["IBV_WR_FLUSH != 0".into()]).is_err() {
        let is_new = |claim: &String| {
            let names = ["IBV_FLUSH_", "_FLUSH ==", "wr_flush", "sizeof(struct ibv_qp_ex)"];
            names.iter().any(|name| claim.contains(name))
        };
        claims.retain(|claim| !is_new(claim));
    }
    compile(&claims).unwrap_or_else(|complaints| panic!("{complaints}"));
}

/// The feature `rdma-sys` calls that crate's functions with our structs.
#[test]
fn every_struct_is_as_large_as_that_of_rdma_sys_or_is_its_start() {
    macro_rules! layouts {
        ($($name:ident)*) => {
            [$((stringify!($name), size_of::<rdma_sys::$name>(), align_of::<rdma_sys::$name>())),*]
        };
    }
    let theirs = layouts! {
        ibv_device ibv_context ibv_context_ops ibv_device_attr ibv_port_attr ibv_async_event ibv_gid ibv_gid_entry
        ibv_global_route ibv_ah_attr ibv_ah ibv_pd ibv_mr ibv_mw ibv_mw_bind_info ibv_mw_bind ibv_comp_channel ibv_cq
        ibv_srq ibv_srq_attr ibv_srq_init_attr ibv_qp ibv_qp_cap ibv_qp_init_attr ibv_qp_attr ibv_sge ibv_recv_wr
        ibv_send_wr ibv_wc rdma_event_channel rdma_cm_id rdma_route rdma_addr rdma_ib_addr rdma_cm_event
        rdma_conn_param rdma_ud_param ibv_ece
    };
    for ours in types::ALL.iter().filter(|ours| place_of_unnamed(ours.name).is_none()) {
        let found = theirs.iter().find(|(name, ..)| *name == ours.name);
        let &(name, size, alignment) = found.unwrap_or_else(|| panic!("add {} to the list", ours.name));
        assert!(
            size == ours.size || (ours.extent == "leading" && size > ours.size),
            "{name} has {size} bytes"
        );
        assert_eq!(alignment, ours.alignment, "{name}");
    }
}

#[test]
fn a_wrong_declaration_is_caught() {
    let members = &[Member { name: "lkey", rust_type: "c_int", offset: 8, size: 4 }];
    let wrong = Type { name: "ibv_sge", kind: "struct", extent: "whole", size: 12, alignment: 8, members };
    let mut claims = claims_about(&wrong);
    claims.push(has_type("&ibv_dealloc_pd", "fn(*mut ibv_cq) -> c_int"));
    assert_eq!(claims.len(), 4);
    for claim in claims {
        assert!(compile(&[claim]).unwrap_err().contains("static assertion failed"));
    }
}

/// The default version is the one that the headers describe.
#[test]
#[cfg(target_env = "gnu")]
fn every_function_is_asked_for_at_its_default_version() {
    for Function { file, name, version, .. } in functions::ALL {
        let [file, name] = [file, name].map(|text| std::ffi::CString::new(*text).unwrap());
        // SAFETY: all are C strings, and the library is checked to be open.
        let (asked, default) = unsafe {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null(), "cannot open {file:?}");
            (libc::dlvsym(library, name.as_ptr(), version.as_ptr()), libc::dlsym(library, name.as_ptr()))
        };
        assert!(!asked.is_null() && asked == default, "{name:?} at {version:?}");
    }
}
