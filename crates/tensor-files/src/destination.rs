//! The place of an output: what may be replaced there, and what is kept of it.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use crossgemm_api::{Error, Result};
use rustix::fs::Access;

use crate::header::{Format, unreadable};
use crate::npz::Archive;
use crate::unfinished::Unfinished;
use crate::{Tensor, safetensors, tensor};

/// The name of the tensor in a safetensors or `.npz` output, unless the operand gives one.
pub(crate) const DEFAULT_NAME: &str = "c";

pub(crate) fn unwritable(error: io::Error) -> Error {
    Error::invalid(format!("cannot be written: {error}"))
}

pub(crate) fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// Whether its extension is that of a format whose tensors have names.
fn has_names(path: &Path) -> bool {
    has_extension(path, "safetensors") || has_extension(path, "npz")
}

/// Splits an output's `FILE:NAME`. The name may look like a file's, and a folder may hold colons.
pub(crate) fn split(operand: &Path) -> (&Path, Option<&str>) {
    let folder = operand.ancestors().skip(1).find(|folder| folder.is_dir());
    let (bytes, skip) =
        (operand.as_os_str().as_bytes(), folder.map_or(0, |it| it.as_os_str().len()));
    let named = (skip..bytes.len()).filter(|&at| bytes[at] == b':').find_map(|at| {
        let (path, name) = (Path::new(OsStr::from_bytes(&bytes[..at])), &bytes[at + 1..]);
        let name = Some(str::from_utf8(name).ok()?).filter(|name| !name.is_empty());
        has_names(path).then_some((path, name))
    });
    let is_file = |path: &Path| has_extension(path, "npy") || has_names(path);
    named.unwrap_or_else(|| tensor::split(operand, is_file))
}

/// The file that writing to a path would change, which need not exist yet.
#[derive(Debug)]
pub(crate) struct Destination(PathBuf);

impl Destination {
    /// Refuses a file that `cp` could not write, or whose tensors would be lost.
    pub fn claim(path: &Path, name: Option<&str>, inputs: &[&Tensor]) -> Result<Self> {
        let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
        let links = std::iter::successors(Some(path.to_owned()), follow);
        let destination = Self(links.take(41).last().unwrap_or_default());
        if !destination.folder().is_dir() {
            let folder = destination.folder().display();
            return Err(Error::invalid(format!("cannot be written: there is no folder {folder}")));
        }
        if destination.earlier()?.is_some() {
            destination.check_nothing_lost(name, inputs)?;
        }
        Ok(destination)
    }

    fn folder(&self) -> &Path {
        self.0.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    /// The file that is there now, if it may be written.
    fn earlier(&self) -> Result<Option<Metadata>> {
        let earlier = match self.0.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            earlier => earlier.map_err(unwritable)?,
        };
        if !earlier.is_file() {
            return Err(Error::invalid("exists and is not a regular file"));
        }
        rustix::fs::access(&self.0, Access::WRITE_OK).map_err(|error| unwritable(error.into()))?;
        Ok(Some(earlier))
    }

    /// Writing to a model reads like adding a tensor, but would replace the whole file. The content
    /// decides, since a link may have any name.
    fn check_nothing_lost(&self, name: Option<&str>, inputs: &[&Tensor]) -> Result<()> {
        let lost = |what| Error::invalid(format!("{what} would be lost; write to a new file"));
        let file = match File::open(&self.0) {
            Err(_) if !has_names(&self.0) => return Ok(()),
            file => file.map_err(|error| lost(format!("{}, so any tensors", unreadable(error))))?,
        };
        let unread = |error| lost(format!("{error}, so any tensors"));
        let own = name.unwrap_or(DEFAULT_NAME);
        let (count, other) = match Format::of(&file) {
            Ok((Format::Safetensors, len)) => {
                let names = safetensors::read(&file, len).map_err(unread)?.0.offset_keys();
                (names.len(), names.into_iter().find(|other| other != own))
            }
            Ok((Format::Npz, _)) => {
                let archive = Archive::open(&file).map_err(unread)?;
                (archive.members(), archive.other_than(own))
            }
            Ok((Format::Gguf, _)) => return Err(lost("is a GGUF file, whose tensors".into())),
            _ => return Ok(()),
        };
        // An input that is alone in its file can be replaced by the result, as a `.npy` can.
        let is_input = inputs.iter().any(|input| input.is_in(&self.0));
        if is_input && name.is_none() && count == 1 {
            return Ok(());
        }
        match other {
            Some(other) => Err(lost(format!("holds other tensors, such as `{other}`, which"))),
            None => Ok(()),
        }
    }

    /// Starts the new file, which no more users can read than could read the earlier one.
    pub fn start(&self) -> Result<Unfinished> {
        let mode = if self.0.exists() { 0o600 } else { 0o666 };
        Unfinished::create(self.folder(), mode).map_err(unwritable)
    }

    /// Puts `new` in its place, with the earlier file's owner, group, mode and attributes.
    pub fn fill(&self, mut new: Unfinished) -> Result<()> {
        if let Some(earlier) = self.earlier()? {
            let (own, ids) =
                (new.file.metadata().map_err(unwritable)?, (earlier.uid(), earlier.gid()));
            if (own.uid(), own.gid()) != ids && fchown(&new.file, Some(ids.0), Some(ids.1)).is_err()
            {
                return self.overwrite(&mut new.file).map_err(unwritable);
            }
            #[cfg(target_os = "linux")]
            let _ = copy_attributes(&self.0, &new.file);
            // Some file systems have no modes.
            let _ = new.file.set_permissions(Permissions::from_mode(earlier.mode() & 0o777));
        }
        new.finish(&self.0).map_err(unwritable)
    }

    /// Only root can give a file away. Others keep its owner as `cp` does, by writing into it.
    fn overwrite(&self, new: &mut File) -> io::Result<()> {
        let (mut earlier, len) =
            (File::options().write(true).open(&self.0)?, new.metadata()?.len());
        allocate(&earlier, len)?;
        new.rewind()?;
        io::copy(new, &mut earlier)?;
        earlier.set_len(len)?;
        earlier.sync_data()
    }
}

/// Takes the disk space for `len` bytes. A file system that cannot do so reports a full disk at the
/// write instead.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub(crate) fn allocate(file: &File, len: u64) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if let Err(error @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT)) =
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, len)
    {
        return Err(error.into());
    }
    Ok(())
}

/// Copies the extended attributes, of which the access control list is one.
#[cfg(target_os = "linux")]
fn copy_attributes(from: &Path, to: &File) -> io::Result<()> {
    use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
    // The new file may have inherited a list from its folder.
    let _ = fremovexattr(to, "system.posix_acl_access");
    // Linux allows neither to be longer.
    let (mut names, mut value) = (vec![0u8; 1 << 16], vec![0u8; 1 << 16]);
    let len = listxattr(from, &mut names[..])?;
    for name in names[..len].split(|&byte| byte == 0) {
        let _ = getxattr(from, name, &mut value[..])
            .and_then(|len| fsetxattr(to, name, &value[..len], XattrFlags::empty()));
    }
    Ok(())
}
