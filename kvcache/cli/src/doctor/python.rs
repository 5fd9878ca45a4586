//! Finds an engine's program, and looks into the Python environment that it belongs to.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Launcher;

/// Searches for a program in the same order as `kvcache run`.
pub fn find_program(launcher: &Launcher, name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(launcher.program.parent().map(Path::to_owned));
    folders.map(|folder| folder.join(name)).find(|file| file.is_file())
}

/// Runs `module` in the Python that `program` belongs to.
pub fn module(program: &Path, module: &str) -> Command {
    let program = program.canonicalize().unwrap_or_else(|_| program.into());
    let mut command = Command::new(program.with_file_name("python3"));
    command.args(["-m", module]).stdin(Stdio::null());
    command
}

pub fn last_line(output: &[u8]) -> String {
    String::from_utf8_lossy(output)
        .lines()
        .last()
        .unwrap_or_default()
        .replace(char::is_control, " ")
}

pub fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Reads the version from the installed files' names, since an import takes many seconds.
pub fn installed_version(program: &Path, packages: &[&str]) -> Option<String> {
    let libraries = program.canonicalize().ok()?.parent()?.parent()?.join("lib");
    let sites = children(libraries)
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    sites.flat_map(children).find_map(|entry| {
        let (name, version) =
            entry.file_name()?.to_str()?.strip_suffix(".dist-info")?.split_once('-')?;
        packages.contains(&name).then(|| version.escape_debug().to_string())
    })
}

fn children(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}
