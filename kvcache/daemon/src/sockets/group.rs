//! The group whose members may use the sockets.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use crate::Error;

#[derive(Debug)]
pub(crate) struct Group {
    pub name: String,
    id: u32,
}

impl Group {
    /// A number needs no entry in the group database, which a container may lack.
    pub fn find(name: &str) -> Result<Self, Error> {
        let named = || Some(nix::unistd::Group::from_name(name).ok()??.gid.as_raw());
        // To chown, the largest id means "leave it as it is".
        let id = named().or_else(|| name.parse().ok()).filter(|&id| id != u32::MAX);
        Ok(Self { id: id.ok_or_else(|| Error::NoSuchGroup(name.into()))?, name: name.into() })
    }

    /// Sets the group before the mode, so that the mode never applies to another group.
    pub fn admit(&self, path: &Path, mode: u32) -> io::Result<()> {
        lchown(path, None, Some(self.id)).map_err(|error| {
            let fault = format!("{error}: is this user in the group {}?", self.name);
            io::Error::new(error.kind(), fault)
        })?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    }

    pub fn check_can_enter(&self, folder: &Path) -> io::Result<()> {
        let found = folder.metadata()?;
        let search_bit = if found.gid() == self.id { 0o010 } else { 0o001 };
        if found.mode() & search_bit == 0 {
            let (name, folder) = (&self.name, folder.display());
            return Err(io::Error::other(format!(
                "the group {name} cannot enter {folder}: run `chgrp {name}` and `chmod g+x` on \
                 it, or choose a folder that does not exist yet"
            )));
        }
        Ok(())
    }
}
