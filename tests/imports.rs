//! Imports run one way: no folder imports from a later one, and no files import each other in a circle.
//!
//! An import counts for the file that defines the item, whatever re-exports lie between. Tests are left out.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use syn::{Item, UseTree, visit::Visit};

/// The library's folders. Each imports only from those before it.
const LAYERS: [&str; 11] = [
    "protocol",
    "store",
    "config",
    "models",
    "tools",
    "environment",
    "client",
    "worker",
    "actors",
    "api",
    "testkit",
];

/// A path as it is written, or that of a module from the crate's root.
type Names = Vec<String>;

/// What one file defines and mentions.
#[derive(Default)]
struct Module {
    file: PathBuf,
    items: BTreeSet<String>,
    imports: BTreeMap<String, Names>,
    globs: Vec<Names>,
    paths: BTreeSet<Names>,
}

impl Module {
    fn import(&mut self, mut path: Names, tree: &UseTree) {
        let (name, alias) = match tree {
            UseTree::Name(it) => (&it.ident, &it.ident),
            UseTree::Rename(it) => (&it.ident, &it.rename),
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|it| self.import(path.clone(), it));
            }
            UseTree::Path(it) => {
                path.push(it.ident.to_string());
                return self.import(path, &it.tree);
            }
        };
        path.extend((name != "self").then(|| name.to_string()));
        let alias = if alias == "self" {
            path[path.len() - 1].clone()
        } else {
            alias.to_string()
        };
        self.imports.insert(alias, path.clone());
        self.paths.insert(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Use(it) => return self.import(Names::new(), &it.tree),
            Item::Mod(_) => return,
            Item::Const(it) => Some(&it.ident),
            Item::Enum(it) => Some(&it.ident),
            Item::Fn(it) => Some(&it.sig.ident),
            Item::Macro(it) => it.ident.as_ref(),
            Item::Static(it) => Some(&it.ident),
            Item::Struct(it) => Some(&it.ident),
            Item::Trait(it) => Some(&it.ident),
            Item::Type(it) => Some(&it.ident),
            _ => None,
        };
        self.items.extend(name.map(ToString::to_string));
        syn::visit::visit_item(self, item);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        let names = Names::from_iter(path.segments.iter().map(|it| it.ident.to_string()));
        self.paths.extend((names.len() > 1).then_some(names));
        syn::visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Names, Module>);

impl Crate {
    /// Reads the module `id` from `file`, and its submodules from `folder`.
    fn read(&mut self, id: Names, file: &Path, folder: &Path) {
        let source = syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap();
        let mut module = Module {
            file: file.into(),
            ..Module::default()
        };
        module.visit_file(&source);
        self.0.insert(id.clone(), module);
        for item in &source.items {
            if let Item::Mod(child) = item
                && child.ident != "tests"
                && child.content.is_none()
            {
                let folder = folder.join(child.ident.to_string());
                let file = if folder.join("mod.rs").exists() {
                    folder.join("mod.rs")
                } else {
                    folder.with_extension("rs")
                };
                self.read(
                    [id.clone(), vec![child.ident.to_string()]].concat(),
                    &file,
                    &folder,
                );
            }
        }
    }

    /// The module that defines the item that `path` names in the module `from`, unless another crate does.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Names> {
        let (first, rest) = path.split_first()?;
        let (module, child) = (&self.0[from], [from, &path[..1]].concat());
        match &**first {
            "crate" => self.resolve(&[], rest),
            "self" => self.resolve(from, rest),
            "super" => self.resolve(&from[..from.len() - 1], rest),
            // A function may have the name of the module that it comes from.
            _ if self.0.contains_key(&child)
                && !(rest.is_empty() && module.imports.contains_key(first)) =>
            {
                self.resolve(&child, rest)
            }
            _ if module.items.contains(first) => Some(from.into()),
            _ => match module.imports.get(first) {
                Some(import) if import[0] == *first && !self.0.contains_key(&child) => None,
                Some(import) => self.resolve(from, &[import, rest].concat()),
                None => (module.globs.iter())
                    .filter(|glob| self.exports(&[from, glob].concat(), first))
                    .find_map(|glob| self.resolve(from, &[glob, path].concat())),
            },
        }
    }

    /// Whether `name` is defined in the module `id` or beneath it, so that a glob may bring it along.
    fn exports(&self, id: &[String], name: &str) -> bool {
        let mut within = self.0.iter().filter(|(other, _)| other.starts_with(id));
        within.any(|(_, module)| module.items.contains(name))
    }

    /// For each module, the others that define what it mentions.
    fn graph(&self) -> BTreeMap<&Names, BTreeSet<Names>> {
        let imported = |id: &Names, module: &Module| {
            let definers = module
                .paths
                .iter()
                .filter_map(|path| self.resolve(id, path));
            definers.filter(|other| other != id).collect()
        };
        self.0
            .iter()
            .map(|(id, module)| (id, imported(id, module)))
            .collect()
    }
}

/// Each import of the crate whose root is `root` that runs upward or lies on a circle.
fn faults(root: &Path) -> Vec<String> {
    let (mut modules, folder) = (Crate::default(), root.parent().unwrap());
    modules.read(Names::new(), root, folder);
    let graph = modules.graph();
    let leads_to = |from: &Names, to: &Names| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(id) = next.pop() {
            next.extend(graph[id].iter().filter(|other| seen.insert(*other)));
        }
        seen.contains(to)
    };
    let layer = |id: &Names| {
        LAYERS
            .iter()
            .position(|it| id.first().is_some_and(|first| first == it))
    };
    let name = |id: &Names| modules.0[id].file.strip_prefix(folder).unwrap().display();

    let mut faults = Vec::new();
    for (from, imported) in &graph {
        for to in imported {
            if layer(from).is_some() && layer(to).is_none_or(|to| Some(to) > layer(from)) {
                faults.push(format!("{} imports upward from {}", name(from), name(to)));
            } else if leads_to(to, from) {
                faults.push(format!(
                    "{} imports in a circle from {}",
                    name(from),
                    name(to)
                ));
            }
        }
    }
    faults
}

#[test]
fn imports_run_one_way() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let faults = ["lib.rs", "bin/subagent/main.rs"]
        .map(|root| faults(&source.join(root)))
        .concat();
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    let folders = fs::read_dir(source)
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let unranked =
        folders.filter(|name| !LAYERS.iter().chain(&["bin", "lib.rs"]).any(|it| name == it));
    assert_eq!(Vec::from_iter(unranked), [""; 0]);
}

#[test]
fn a_circle_or_an_upward_import_is_found_through_re_exports() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("store")).unwrap();
    for (file, source) in [
        ("lib.rs", "mod api; mod store; pub use api::Handle;"),
        ("api.rs", "pub struct Handle;"),
        ("store/mod.rs", "mod a; mod b; pub use a::*; pub use b::B;"),
        ("store/a.rs", "use super::B; pub struct A(crate::Handle);"),
        (
            "store/b.rs",
            "use crate::store::{self}; pub struct B(store::A);",
        ),
    ] {
        fs::write(folder.path().join(file), source).unwrap();
    }
    assert_eq!(
        faults(&folder.path().join("lib.rs")),
        [
            "store/a.rs imports upward from api.rs",
            "store/a.rs imports in a circle from store/b.rs",
            "store/b.rs imports in a circle from store/a.rs",
        ]
    );
}
