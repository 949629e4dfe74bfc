//! No modules import each other in a circle.
//!
//! A file imports each name that its code uses from the file that defines the name, through however many re-exports.
//! Documentation and `#[cfg(test)]` modules do not count. Nor does declaring a child, or re-exporting from one.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Item, UseTree, Visibility};

#[test]
fn rdma_core_safe_has_no_circles() {
    check("rdma-core-safe");
}

#[test]
fn rdma_async_has_no_circles() {
    check("rdma-async");
}

#[test]
fn rdma_pingpong_has_no_circles() {
    check("rdma-pingpong");
}

fn check(package: &str) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(package).join("src");
    let mut library = Library { source, modules: BTreeMap::new() };
    library.read_file(Vec::new(), "lib.rs");

    let files = library.graph(|_, module| module.file.clone());
    let top_level = library.graph(|path, _| path.first().map_or("crate", String::as_str).to_owned());
    assert!(!files.is_empty(), "no imports were found in {package}");

    let mut report = String::new();
    for graph in [files, top_level] {
        for circle in circles(&graph) {
            describe(&mut report, &graph, &circle);
        }
    }
    assert!(report.is_empty(), "modules of {package} import each other:\n{report}");
}

/// The segments of a path, such as `crate::memory::Buffer`.
type Segments = Vec<String>;

/// For each importer, the names that it takes from each of the others.
type Graph = BTreeMap<String, BTreeMap<String, BTreeSet<String>>>;

/// Finds the largest groups in which each member leads to every other.
fn circles(graph: &Graph) -> BTreeSet<BTreeSet<&str>> {
    let reach: BTreeMap<_, _> = graph.keys().map(|node| (node.as_str(), reachable(graph, node))).collect();
    let leads_to = |from: &str, to: &str| reach.get(from).is_some_and(|nodes| nodes.contains(to));
    reach
        .iter()
        .filter(|(node, _)| leads_to(node, node))
        .map(|(node, others)| others.iter().copied().filter(|other| leads_to(other, node)).collect())
        .collect()
}

fn reachable<'a>(graph: &'a Graph, start: &'a str) -> BTreeSet<&'a str> {
    let mut found = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(node) = pending.pop() {
        for next in graph.get(node).into_iter().flat_map(BTreeMap::keys) {
            if found.insert(next.as_str()) {
                pending.push(next);
            }
        }
    }
    found
}

fn describe(report: &mut String, graph: &Graph, circle: &BTreeSet<&str>) {
    writeln!(report, "\na circle of {}:", circle.len()).unwrap();
    for &from in circle {
        for (to, names) in graph[from].iter().filter(|(to, _)| circle.contains(to.as_str())) {
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            writeln!(report, "    {from} -> {to}: {}", names.join(", ")).unwrap();
        }
    }
}

struct Library {
    source: PathBuf,
    /// Each module, by its path from the crate's root.
    modules: BTreeMap<Segments, Module>,
}

/// What a path leads to: a module, or else an item that the module defines.
struct Target {
    module: Segments,
    item: Option<String>,
}

impl Library {
    fn read_file(&mut self, path: Segments, file: &str) {
        let text = fs::read_to_string(self.source.join(file)).expect(file);
        self.read_items(path, file, &syn::parse_file(&text).expect(file).items);
    }

    fn read_items(&mut self, path: Segments, file: &str, items: &[Item]) {
        let mut module = Module { file: file.to_owned(), ..Module::default() };
        for item in items {
            match item {
                Item::Mod(child) if is_for_tests(child) => {}
                Item::Mod(child) => self.read_child(&path, file, child),
                _ => module.add(item),
            }
        }
        self.modules.insert(path, module);
    }

    fn read_child(&mut self, parent: &[String], file: &str, child: &syn::ItemMod) {
        let path = [parent, &[child.ident.to_string()]].concat();
        let stem = path.join("/");
        match &child.content {
            Some((_, items)) => self.read_items(path, file, items),
            None if self.source.join(&stem).join("mod.rs").exists() => {
                self.read_file(path, &format!("{stem}/mod.rs"));
            }
            None => self.read_file(path, &format!("{stem}.rs")),
        }
    }

    /// Builds the graph of imports between the groups into which `group` sorts the modules.
    fn graph(&self, group: impl Fn(&Segments, &Module) -> String) -> Graph {
        let mut graph = Graph::new();
        for (path, module) in &self.modules {
            let resolve = |used: &Segments| self.resolve(path, used, &mut BTreeSet::new());
            let used = module.used.iter().filter_map(resolve);
            let exported = module.exported.iter().filter_map(resolve);
            for target in used.chain(exported.filter(|target| !target.module.starts_with(path))) {
                let from = group(path, module);
                let to = group(&target.module, &self.modules[&target.module]);
                if let Some(item) = target.item
                    && from != to
                {
                    graph.entry(from).or_default().entry(to).or_default().insert(item);
                }
            }
        }
        graph
    }

    /// Follows a path that is written in `module`. It gives `None` for a local name, and for another crate's.
    fn resolve(&self, module: &[String], path: &[String], seen: &mut BTreeSet<Segments>) -> Option<Target> {
        let mut module = module.to_vec();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                _ => {
                    // A function may have the name of a module, and only a module can be followed by more.
                    let child = [&module[..], std::slice::from_ref(name)].concat();
                    if index + 1 < path.len() && self.modules.contains_key(&child) {
                        module = child;
                        continue;
                    }
                    let target = self.find(&module, name, seen)?;
                    if target.item.is_some() {
                        return Some(target);
                    }
                    module = target.module;
                }
            }
        }
        Some(Target { module, item: None })
    }

    /// Looks a name up in a module. `seen` holds the look-ups under way, since globs may lead back to them.
    fn find(&self, path: &[String], name: &str, seen: &mut BTreeSet<Segments>) -> Option<Target> {
        let full = [path, &[name.to_owned()]].concat();
        if !seen.insert(full.clone()) {
            return None;
        }
        let module = &self.modules[path];
        let here = || Target { module: path.to_vec(), item: Some(name.to_owned()) };
        let target = if module.defined.contains(name) {
            Some(here())
        } else if let Some(import) = module.imports.get(name) {
            self.resolve(path, import, seen)
        } else if self.modules.contains_key(&full) {
            Some(Target { module: full.clone(), item: None })
        } else {
            let from_glob = |glob: &Segments| {
                let target = self.resolve(path, glob, seen)?;
                self.find(&target.module, name, seen)
            };
            module.globs.iter().find_map(from_glob).or_else(|| module.in_macros.contains(name).then(here))
        };
        seen.remove(&full);
        target
    }
}

fn is_for_tests(module: &syn::ItemMod) -> bool {
    let mut conditions = module.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|condition| condition.parse_args::<syn::Ident>().is_ok_and(|name| name == "test"))
}

#[derive(Default)]
struct Module {
    file: String,
    defined: BTreeSet<String>,
    /// The words in calls of macros that make items. Those which are found nowhere else count as defined here.
    in_macros: BTreeSet<String>,
    imports: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    /// The paths in the code, and in private `use` items.
    used: BTreeSet<Segments>,
    /// The paths in the other `use` items.
    exported: BTreeSet<Segments>,
}

impl Module {
    fn add(&mut self, item: &Item) {
        match item {
            Item::Const(syn::ItemConst { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. })
            | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. })
            | Item::Macro(syn::ItemMacro { ident: Some(ident), .. })
            | Item::Static(syn::ItemStatic { ident, .. })
            | Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Trait(syn::ItemTrait { ident, .. })
            | Item::Type(syn::ItemType { ident, .. })
            | Item::Union(syn::ItemUnion { ident, .. }) => {
                self.defined.insert(ident.to_string());
            }
            Item::Macro(call) => {
                let words = paths_in(call.mac.tokens.clone()).into_iter().filter(|path| path.len() == 1);
                self.in_macros.extend(words.flatten());
            }
            _ => {}
        }
        self.visit_item(item);
    }

    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_private: bool) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_private);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(path.clone(), tree, is_private));
            }
            UseTree::Name(leaf) => {
                if leaf.ident != "self" {
                    path.push(leaf.ident.to_string());
                }
                self.imports.insert(path[path.len() - 1].clone(), path.clone());
            }
            UseTree::Rename(leaf) => {
                path.push(leaf.ident.to_string());
                self.imports.insert(leaf.rename.to_string(), path.clone());
            }
            UseTree::Glob(_) => self.globs.push(path.clone()),
        }
        let paths = if is_private { &mut self.used } else { &mut self.exported };
        paths.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Vec::new(), &item.tree, matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.used.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.used.extend(paths_in(call.tokens.clone()));
        visit::visit_macro(self, call);
    }
}

/// Picks the paths out of a macro's tokens, which `syn` does not parse.
fn paths_in(tokens: TokenStream) -> Vec<Segments> {
    let mut paths: Vec<Segments> = Vec::new();
    let mut continues = false;
    for token in tokens {
        match &token {
            TokenTree::Punct(mark) if mark.as_char() == ':' => {
                continues |= mark.spacing() == Spacing::Joint;
                continue;
            }
            TokenTree::Ident(word) => match paths.last_mut() {
                Some(path) if continues => path.push(word.to_string()),
                _ => paths.push(vec![word.to_string()]),
            },
            TokenTree::Group(group) => paths.extend(paths_in(group.stream())),
            _ => {}
        }
        continues = false;
    }
    paths
}
