//! The store's folder: making pools, and finding them again after a restart.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::census::Census;
use super::garbage::CollectorThread;
use super::manifest::{self, Description, Manifest};
use super::mapping::{CHUNK_PAGES, can_populate};
use super::pool::{self, Pool, damaged};
use super::tree::ROOT_LEVEL;
use super::volume::{Root, Volume};
use super::{Budget, HOLE, PAGE_SIZE, Page, Shortage, explain};

pub struct Store {
    pub folder: PathBuf,
    pub budget: Arc<Budget>,
    _collector: CollectorThread,
}

/// A disk that was on file.
pub enum Found<Disk> {
    Whole {
        id: String,
        volume: Volume,
        disk: Disk,
    },
    /// Its files are left as they are, since another release may understand them.
    Unreadable {
        id: String,
        name: Option<String>,
        reason: String,
    },
}

impl Store {
    pub fn new(folder: &Path, limit: u64) -> Store {
        let budget = Arc::new(Budget::new(limit));
        Store {
            folder: folder.to_owned(),
            _collector: CollectorThread::start(budget.clone()),
            budget,
        }
    }

    /// An empty volume in a pool of its own. It exists on file once it is saved.
    pub fn create(&self, id: &str) -> io::Result<Volume> {
        let folder = self.folder.join(id);
        DirBuilder::new().mode(0o700).create(&folder)?;
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(folder.join(pool::FILE_NAME));
        let pool = file.and_then(|file| Pool::create(file, self.budget.clone()));
        pool.and_then(|pool| {
            pool.seal(id.as_bytes())?;
            Volume::empty(Arc::new(pool), id, Some(manifest::path(&folder, id)))
                .map_err(|error| io::Error::other(explain(error)))
        })
        .inspect_err(|_| drop(fs::remove_dir_all(&folder)))
    }

    /// A volume that is on no file and takes no data, for a disk that must refuse all I/O.
    pub fn placeholder() -> io::Result<Volume> {
        let pool = Pool::create(
            memfd_create("placeholder", MFdFlags::MFD_CLOEXEC)?.into(),
            Arc::new(Budget::new(0)),
        )?;
        Volume::empty(Arc::new(pool), "placeholder", None)
            .map_err(|error| io::Error::other(explain(error)))
    }

    fn pools(&self) -> io::Result<Vec<PathBuf>> {
        let mut folders = fs::read_dir(&self.folder)?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()?;
        folders.retain(|path| path.is_dir());
        folders.sort();
        Ok(folders)
    }

    /// Removes the files of a disk that was found unreadable.
    pub fn remove_unreadable(&self, id: &str) -> io::Result<()> {
        let is_empty = |folder: &Path| manifest::ids(folder).is_ok_and(|ids| ids.is_empty());
        let manifests = self
            .pools()?
            .into_iter()
            .map(|folder| manifest::path(&folder, id));
        manifests
            .filter(|path| path.exists())
            .try_for_each(|path| manifest::remove(&path, is_empty))
    }

    /// Opens every disk, and frees whatever no disk refers to.
    pub fn recover<Disk: Description>(&self) -> io::Result<Vec<Found<Disk>>> {
        let mut found = Vec::new();
        for folder in self.pools()? {
            let ids = manifest::ids(&folder)?;
            if ids.is_empty() {
                fs::remove_dir_all(&folder)?;
                continue;
            }
            match self.open_pool(&folder, &ids) {
                Ok(disks) => found.extend(disks),
                // One bad manifest hides which pages are free, so it takes the whole pool out of service.
                Err(error) => found.extend(ids.into_iter().map(|id| Found::Unreadable {
                    name: name_in(&manifest::path(&folder, &id)),
                    id,
                    reason: error.to_string(),
                })),
            }
        }
        Ok(found)
    }

    fn open_pool<Disk: Description>(
        &self,
        folder: &Path,
        ids: &[String],
    ) -> io::Result<Vec<Found<Disk>>> {
        let manifests = ids
            .iter()
            .map(|id| manifest::read(&manifest::path(folder, id)))
            .collect::<io::Result<Vec<Manifest<Disk>>>>()?;
        let file = File::options()
            .read(true)
            .write(true)
            .open(folder.join(pool::FILE_NAME));
        let file =
            file.map_err(|error| io::Error::other(format!("its pool cannot be opened ({error})")))?;
        let pool = Arc::new(Pool::open(file, self.budget.clone())?);
        let sealed = pool.check_seal(folder.file_name().unwrap_or_default().as_encoded_bytes())?;
        let end = Page::try_from(pool.file.metadata()?.len() / PAGE_SIZE)
            .map_err(|_| damaged("it is too long"))?;
        let chunks = (0..end.div_ceil(CHUNK_PAGES))
            .map(|_| {
                pool.map
                    .grow(&pool.file)
                    .map_err(|_| io::Error::other(Shortage::AddressSpace))
            })
            .collect::<io::Result<Vec<_>>>()?;

        // The first release, which may have served a sealed pool too, leaves touching new pages to the kernel.
        let mut census = Census::new(&pool, end, sealed && can_populate())?;
        let mut found = Vec::new();
        for (id, mut manifest) in ids.iter().zip(manifests) {
            let pages = census.enter_anchor(manifest.anchor)?;
            pool.check_anchor(id, manifest.anchor)?;
            let mut volume = Volume::at(
                pool.clone(),
                Some(manifest::path(folder, id)),
                manifest.anchor,
                pages,
            );
            for snapshot in &mut manifest.snapshots {
                snapshot.pages = census.enter(snapshot.root, ROOT_LEVEL)?;
            }
            volume.snapshots = manifest.snapshots;
            found.push((id.clone(), volume, manifest.disk));
        }

        manifest::remove_drafts(folder)?;
        found
            .iter()
            .for_each(|(_, volume, _)| volume.slot(Root::Shadow).store(HOLE, Relaxed));
        let mut allocator = pool.allocator();
        allocator.adopt(census.in_use);
        for chunk in chunks {
            let mut free_from = chunk.start;
            for page in (chunk.start..chunk.end.min(end))
                .filter(|&page| pool.map.references(page).load(Relaxed) > 0)
            {
                allocator.punch(free_from..page);
                free_from = page + 1;
            }
            allocator.punch(free_from..chunk.end);
        }
        Ok(found
            .into_iter()
            .map(|(id, volume, disk)| Found::Whole { id, volume, disk })
            .collect())
    }
}

/// Every format keeps the disk's name in the same place.
fn name_in(manifest: &Path) -> Option<String> {
    let value: serde_json::Value = serde_json::from_slice(&fs::read(manifest).ok()?).ok()?;
    value["disk"]["name"].as_str().map(str::to_owned)
}
