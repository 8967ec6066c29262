//! The disk cache of compiled kernels that crossgemm's back ends share. It is an internal part of
//! crossgemm: its file format is stable, its Rust interface is not.
//!
//! An entry is the file `<name>-<source digest>-<compiler digest>.kernel`, which holds:
//!
//! | Bytes | Content |
//! |---|---|
//! | 8 | `CGKERNEL` |
//! | 4 | the format version, 1, little-endian |
//! | 32 | SHA-256 of the rest |
//! | rest | the compiler's output |
//!
//! A bundle of kernels compiled ahead is a folder of the same files.

mod places;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

pub use places::{installed_folders, is_world_writable, own_file};
use sha2::{Digest, Sha256};

const HEADER: &[u8; 12] = b"CGKERNEL\x01\0\0\0";
/// How the name of an entry starts while it is being written.
const DRAFT: &str = ".crossgemm-draft-";
/// A hundred times the largest kernel.
const LARGEST_ENTRY: u64 = 128 << 20;

/// What a kernel is compiled from.
#[derive(Clone, Debug)]
pub struct Key(String);

impl Key {
    /// `name` is for people and holds no `/`. `inputs` are the source, options and architecture.
    pub fn new<S: AsRef<[u8]>>(name: &str, inputs: impl IntoIterator<Item = S>) -> Self {
        Self(format!("{name}-{}-", digest(inputs)))
    }

    fn file_name(&self, compiler: &str) -> String {
        format!("{}{}.kernel", self.0, &digest([compiler])[..8])
    }
}

fn digest<S: AsRef<[u8]>>(parts: impl IntoIterator<Item = S>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Folders of kernels compiled ahead, which are only read, and one folder that new ones go to.
#[derive(Clone, Debug)]
pub struct Cache {
    bundles: Vec<PathBuf>,
    folder: Option<PathBuf>,
}

impl Cache {
    /// The bundles of `CROSSGEMM_KERNEL_PATH` and of the installation, and the user's cache folder.
    pub fn from_env() -> Self {
        Self { bundles: places::bundles(), folder: places::cache_folder() }
    }

    /// A cache in `folder` alone.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { bundles: Vec::new(), folder: Some(folder.into()) }
    }

    /// The kernel's entries in each bundle, first those of the `preferred` compilers in that order.
    pub fn bundled(&self, key: &Key, preferred: &[String]) -> impl Iterator<Item = Vec<u8>> {
        self.bundles.iter().flat_map(move |folder| entries(folder, key, preferred))
    }

    /// The kernel's entries in the cache, in the order of [`Cache::bundled`].
    pub fn cached_by_any(&self, key: &Key, preferred: &[String]) -> impl Iterator<Item = Vec<u8>> {
        self.trusted_folder().into_iter().flat_map(move |folder| entries(folder, key, preferred))
    }

    /// The cached kernel from `compiler`.
    pub fn cached(&self, key: &Key, compiler: &str) -> Option<Vec<u8>> {
        read(&self.trusted_folder()?.join(key.file_name(compiler)))
    }

    fn trusted_folder(&self) -> Option<&Path> {
        self.folder.as_deref().filter(|folder| !is_world_writable(folder))
    }

    /// The cached kernel, or else what `compile` returns, which is then stored if it can be.
    pub fn get_or_compile<E>(
        &self,
        key: &Key,
        compiler: &str,
        compile: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        if let Some(code) = self.cached(key, compiler) {
            return Ok(code);
        }
        let code = compile()?;
        if let Err(error) = self.store(key, compiler, &code) {
            tracing::debug!(%error, "a compiled kernel was not cached");
        }
        Ok(code)
    }

    /// Publishes a kernel by rename, so that no reader sees part of it. An error names the folder.
    pub fn store(&self, key: &Key, compiler: &str, code: &[u8]) -> io::Result<()> {
        let folder = self.folder.as_deref();
        let folder =
            folder.ok_or_else(|| io::Error::other("no cache folder; set CROSSGEMM_CACHE_DIR"))?;
        let publish = || {
            let mut builder = std::fs::DirBuilder::new();
            // Under a umask of 0 the folder would be one that is not trusted.
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o775);
            builder.recursive(true).create(folder)?;
            if is_world_writable(folder) {
                return Err(io::Error::other("anyone can write it, so kernels there are ignored"));
            }
            remove_abandoned_drafts(folder);
            let mut file = tempfile::NamedTempFile::with_prefix_in(DRAFT, folder)?;
            file.write_all(&[HEADER, &Sha256::digest(code)[..], code].concat())?;
            #[cfg(unix)]
            file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
            file.persist(folder.join(key.file_name(compiler)))?;
            Ok(())
        };
        publish().map_err(|e| io::Error::new(e.kind(), format!("{}: {e}", folder.display())))
    }
}

/// Writing an entry takes milliseconds, so an old draft is that of a process that was killed.
fn remove_abandoned_drafts(folder: &Path) {
    for file in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
        if file.file_name().to_string_lossy().starts_with(DRAFT)
            && age().is_some_and(|age| age.as_secs() > 600)
        {
            let _ = std::fs::remove_file(file.path());
        }
    }
}

fn entries(folder: &Path, key: &Key, preferred: &[String]) -> impl Iterator<Item = Vec<u8>> {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let names = files.filter_map(|file| file.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.starts_with(&key.0)).collect();
    names.sort_by_cached_key(|name| {
        let others = preferred.iter().take_while(|compiler| key.file_name(compiler) != *name);
        (others.count(), name.clone())
    });
    names.into_iter().filter_map(|name| read(&folder.join(name)))
}

/// The code in an entry, unless it is missing, damaged, of another format or no ordinary file.
fn read(path: &Path) -> Option<Vec<u8>> {
    let mut options = std::fs::File::options();
    // Opening a FIFO would wait for a writer.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NONBLOCK);
    let (mut file, mut bytes) = (options.read(true).open(path).ok()?, Vec::new());
    file.metadata().ok().filter(|file| file.is_file() && file.len() <= LARGEST_ENTRY)?;
    file.read_to_end(&mut bytes).ok()?;
    let (checksum, code) = bytes.strip_prefix(HEADER)?.split_at_checked(32)?;
    (Sha256::digest(code)[..] == *checksum).then(|| code.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key() -> Key {
        Key::new("demo", ["source", "sm_90"])
    }

    fn compiled(cache: &Cache, key: &Key, compiler: &str, code: &[u8]) -> Vec<u8> {
        cache.get_or_compile(key, compiler, || Ok::<_, ()>(code.to_vec())).unwrap()
    }

    #[test]
    fn an_entry_is_reused_only_for_the_same_inputs_and_compiler() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path());
        assert_eq!(compiled(&cache, &key(), "13.0", b"first"), b"first");
        assert_eq!(compiled(&cache, &key(), "13.0", b"second"), b"first");
        assert_eq!(compiled(&cache, &key(), "12.8", b"third"), b"third");
        let shifted = Key::new("demo", ["sources", "m_90"]);
        assert_eq!(compiled(&cache, &shifted, "13.0", b"fourth"), b"fourth");
    }

    #[test]
    fn a_damaged_entry_is_rebuilt() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path());
        compiled(&cache, &key(), "13.0", b"code");
        let path = folder.path().join(key().file_name("13.0"));
        let whole = std::fs::read(&path).unwrap();
        let flipped = [&whole[..whole.len() - 1], b"X"].concat();
        for damaged in [&whole[..0], &whole[..20], &whole[..whole.len() - 1], &flipped] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(compiled(&cache, &key(), "13.0", b"code"), b"code");
            assert_eq!(std::fs::read(&path).unwrap(), whole);
        }
    }

    #[cfg(unix)]
    #[test]
    fn what_is_no_entry_is_ignored_without_reading_or_waiting() {
        let odd: [fn(&Path); 5] = [
            |path| {
                assert!(std::process::Command::new("mkfifo").arg(path).status().unwrap().success())
            },
            |path| std::fs::create_dir(path).unwrap(),
            |path| std::os::unix::fs::symlink("/dev/zero", path).unwrap(),
            |path| std::os::unix::fs::symlink(path, path).unwrap(),
            |path| std::fs::File::create(path).unwrap().set_len(1 << 36).unwrap(),
        ];
        for make in odd {
            let folder = tempfile::tempdir().unwrap();
            make(&folder.path().join(key().file_name("13.0")));
            let cache = Cache { bundles: vec![folder.path().into()], ..Cache::at(folder.path()) };
            assert_eq!(
                cache.bundled(&key(), &[]).chain(cache.cached_by_any(&key(), &[])).count(),
                0
            );
            assert_eq!(compiled(&cache, &key(), "13.0", b"code"), b"code");
        }
    }

    #[test]
    fn a_killed_writers_draft_is_removed_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let files = [(DRAFT, 3600), (DRAFT, 1), ("notes", 3600)].map(|(prefix, seconds)| {
            let path = folder.path().join(format!("{prefix}{seconds}"));
            let then = std::time::SystemTime::now() - std::time::Duration::from_secs(seconds);
            std::fs::File::create(&path).unwrap().set_modified(then).unwrap();
            path
        });
        compiled(&Cache::at(folder.path()), &key(), "13.0", b"code");
        assert_eq!(files.map(|path| path.exists()), [false, true, true]);
    }

    #[test]
    fn entries_come_in_the_order_of_preference() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, compilers) = (Cache::at(folder.path()), ["13.0", "12.8", "12.4", "unheard of"]);
        for compiler in compilers {
            compiled(&cache, &key(), compiler, compiler.as_bytes());
        }
        let preferred = ["13.1", "13.0", "12.8", "12.4"].map(String::from);
        let found: Vec<_> = cache.cached_by_any(&key(), &preferred).collect();
        assert_eq!(found, compilers.map(str::as_bytes));
    }

    #[test]
    fn a_cache_that_cannot_be_written_is_no_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::at(file.path().join("below-a-file"));
        assert_eq!(compiled(&cache, &key(), "13.0", b"code"), b"code");
        let error = cache.store(&key(), "13.0", b"code").unwrap_err();
        assert!(error.to_string().contains("below-a-file"));
    }

    #[test]
    fn a_reader_never_sees_part_of_an_entry() {
        let folder = tempfile::tempdir().unwrap();
        let cache = &Cache::at(folder.path().join("made/on/demand"));
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    for _ in 0..10 {
                        cache.store(&key(), "13.0", &[writer; 20_000]).unwrap();
                        let code = cache.cached_by_any(&key(), &[]).next().unwrap();
                        assert_eq!(code, [code[0]; 20_000]);
                    }
                });
            }
        });
        assert_eq!(folder.path().join("made/on/demand").read_dir().unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn a_folder_that_anyone_can_write_is_neither_read_nor_filled() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path());
        compiled(&cache, &key(), "13.0", b"planted");
        let open = std::os::unix::fs::PermissionsExt::from_mode(0o1777);
        std::fs::set_permissions(folder.path(), open).unwrap();
        assert_eq!(compiled(&cache, &key(), "13.0", b"fresh"), b"fresh");
        assert!(cache.store(&key(), "13.0", b"fresh").unwrap_err().to_string().contains("anyone"));
    }

    #[test]
    fn a_bundle_in_format_1_opens_without_a_compiler() {
        let folder = tempfile::tempdir().unwrap();
        let checksum = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let checksum = (0..32).map(|i| u8::from_str_radix(&checksum[2 * i..][..2], 16).unwrap());
        let entry: Vec<u8> =
            b"CGKERNEL\x01\0\0\0".iter().copied().chain(checksum).chain(*b"abc").collect();
        std::fs::write(folder.path().join(key().file_name("any")), entry).unwrap();
        let cache = Cache { bundles: vec![folder.path().into()], folder: None };
        assert_eq!(cache.bundled(&key(), &[]).next().unwrap(), b"abc");
        assert_eq!(cache.bundled(&Key::new("demo", ["other"]), &[]).next(), None);
    }
}
