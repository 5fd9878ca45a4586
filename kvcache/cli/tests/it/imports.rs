//! Sibling modules must not import each other in a circle.
//!
//! A module depends on a sibling if any file under it names anything under that sibling, directly
//! or through a re-export. What the parent itself defines is shared by all of its children, so
//! using it is no dependency. Unit tests do not count.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::iter::Peekable;
use std::path::Path;

const CRATES: &[&str] = &[
    "proto",
    "kvcache/core",
    "kvcache/transfer",
    "kvcache/tier",
    "kvcache/client",
    "kvcache/daemon",
    "kvcache/plan",
    "kvcache/cli",
    "connector/native",
];

/// A path such as `super::disk::Io`, or a module's path from its crate's root.
type Names = Vec<String>;
/// A module, and a sibling that it depends on.
type Edge = (String, String);
/// Each edge, with one use that causes it.
type Edges = BTreeMap<Edge, String>;

#[derive(Default)]
struct Module {
    /// Every path that its file mentions.
    paths: Vec<Names>,
    /// The paths of its `use` declarations.
    imports: Vec<Names>,
}

fn parse(source: &str) -> Module {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let pad = |c: char| if is_word(c) { c.to_string() } else { format!(" {c} ") };
    let spaced: String = code.join(" ").replace("::", "§").chars().map(pad).collect();
    let (mut tokens, mut module) = (spaced.split_whitespace().peekable(), Module::default());
    while tokens.peek().is_some() {
        let is_import = tokens.next_if_eq(&"use").is_some();
        let paths = expand(&mut tokens, Vec::new());
        module.imports.extend(paths.iter().filter(|_| is_import).cloned());
        module.paths.extend(paths);
    }
    module
}

/// Reads one path, and turns `a::{b, c}` into `a::b` and `a::c`. The token `§` stands for `::`.
fn expand<'a>(tokens: &mut Peekable<impl Iterator<Item = &'a str>>, mut path: Names) -> Vec<Names> {
    if !path.is_empty() && tokens.next_if_eq(&"{").is_some() {
        let mut paths = Vec::new();
        while tokens.next_if_eq(&"}").is_none() && tokens.peek().is_some() {
            paths.extend(expand(tokens, path.clone()));
            tokens.next_if_eq(&",");
        }
        return paths;
    }
    path.extend(tokens.next().map(String::from));
    // An alias counts as one more name, so that a renamed re-export is found by its new name.
    let continues = tokens.next_if(|token| ["§", "as"].contains(token)).is_some();
    if continues { expand(tokens, path) } else { vec![path] }
}

/// The module that defines what `path` names in the module `here`.
fn resolve(modules: &BTreeMap<Names, Module>, mut here: Names, path: &Names) -> Names {
    for (index, name) in path.iter().enumerate() {
        let child = [&here[..], std::slice::from_ref(name)].concat();
        match name.as_str() {
            "crate" => here.clear(),
            "super" => drop(here.pop()),
            "self" => {}
            _ if modules.contains_key(&child) => here = child,
            _ => {
                let mut imports = modules[&here].imports.iter();
                let import = imports.find(|import| index > 0 && import.last() == Some(name));
                return import.map_or(here.clone(), |import| resolve(modules, here, import));
            }
        }
    }
    here
}

fn dependencies(modules: &BTreeMap<Names, Module>) -> Edges {
    let mut edges = Edges::new();
    for (user, module) in modules {
        for path in module.paths.iter().filter(|path| path.len() > 1) {
            let used = resolve(modules, user.clone(), path);
            if let Some(depth) = user.iter().zip(&used).position(|(a, b)| a != b) {
                let [from, to] = [user, &used].map(|module| module[..=depth].join("::"));
                edges.insert((from, to), format!("{} uses {}", user.join("::"), path.join("::")));
            }
        }
    }
    edges
}

fn shortest_circle_through(edges: &Edges, first: &Edge) -> Option<Vec<Edge>> {
    let (mut seen, mut walks) = (BTreeSet::new(), VecDeque::from([vec![first.clone()]]));
    while let Some(walk) = walks.pop_front() {
        let end = &walk.last()?.1;
        if *end == first.0 {
            return Some(walk);
        }
        let next = edges.keys().filter(|(from, to)| from == end && seen.insert(to));
        walks.extend(next.map(|edge| [&walk[..], std::slice::from_ref(edge)].concat()));
    }
    None
}

/// Circles that share no edge, shortest first, each as the uses that form it.
fn circles(modules: &BTreeMap<Names, Module>) -> Vec<String> {
    let (mut edges, mut found) = (dependencies(modules), Vec::new());
    while let Some(circle) =
        edges.keys().filter_map(|edge| shortest_circle_through(&edges, edge)).min_by_key(Vec::len)
    {
        found.push(Vec::from_iter(circle.iter().filter_map(|edge| edges.remove(edge))).join(", "));
    }
    found
}

fn read(folder: &Path, parent: &Names, modules: &mut BTreeMap<Names, Module>) {
    for entry in fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.clone();
        module.extend((name != "lib" && name != "mod").then(|| name.into()));
        if file.is_dir() {
            read(&file, &module, modules);
        } else if file.extension().is_some_and(|ending| ending == "rs") && !name.ends_with("tests")
        {
            modules.insert(module, parse(&fs::read_to_string(&file).unwrap()));
        }
    }
}

#[test]
fn no_crate_has_an_import_circle() {
    let mut found = Vec::new();
    for name in CRATES {
        let (root, mut modules) = (Path::new(env!("CARGO_MANIFEST_DIR")), BTreeMap::new());
        read(&root.join("../..").join(name).join("src"), &Vec::new(), &mut modules);
        found.extend(circles(&modules).iter().map(|circle| format!("{name}: {circle}")));
    }
    assert!(found.is_empty(), "import circles:\n{}", found.join("\n"));
}

#[test]
fn a_circle_is_found_through_children_and_re_exports() {
    let files = [
        ("", "pub use a::A as B; struct Shared;"),
        ("a", "use crate::{Shared, c}; struct A;"),
        ("a/inner", "fn f() { super::super::b::g() }"),
        ("b", "use crate::{c::{self, C}, B,};"),
        ("c", "// crate::a::A\nuse super::Shared;\n#[cfg(test)]\nmod tests { use crate::b; }"),
    ];
    let names = |file: &str| file.split_terminator('/').map(String::from).collect();
    assert_eq!(
        circles(&files.map(|(file, source)| (names(file), parse(source))).into()),
        ["a::inner uses super::super::b::g, b uses crate::B"]
    );
}
