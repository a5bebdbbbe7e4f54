//! What a write does to the file that is there, and to its links, permissions and owner.

use std::fs;

use fusegraph::{ErrorKind, Result, Tensor, Tensors};

use crate::{Folder, assert_fails};

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = Folder::new();
    for (file, name) in [("x.npz", "z\0"), ("x.safetensors", "__metadata__")] {
        let tensors = Tensors::from_iter([("A", Tensor::scalar(1_u8)), (name, Tensor::scalar(2_u8))]);
        assert_fails(tensors.save(folder.with(file, "old")), ErrorKind::Input, "name");
        assert_eq!(fs::read_to_string(folder.path(file)).unwrap(), "old");
    }
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 2);
}

#[test]
fn a_read_only_file_is_not_replaced() {
    let folder = Folder::new();
    let file = folder.with("x.npy", "old");
    let mut permissions = fs::metadata(&file).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&file, permissions).unwrap();
    assert_fails(Tensor::scalar(3_u8).save(&file), ErrorKind::Io, "x.npy: it is read-only");
    assert_eq!(fs::read_to_string(file).unwrap(), "old");
}

#[test]
fn other_hard_links_keep_the_old_contents() -> Result<()> {
    let folder = Folder::new();
    let (file, snapshot) = (folder.with("x.npy", "old"), folder.path("snapshot"));
    fs::hard_link(&file, &snapshot).unwrap();
    Tensor::scalar(3_u8).save(&file)?;
    assert_eq!((Tensor::load(file)?.item::<u8>()?, &*fs::read_to_string(snapshot).unwrap()), (3, "old"));
    Ok(())
}

#[cfg(unix)]
#[test]
fn saving_through_a_link_keeps_the_link_the_permissions_and_the_owner() -> Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
    let folder = Folder::new();
    let (file, link) = (folder.with("file.npy", ""), folder.path("link.npy"));
    let access = |path| fs::metadata(path).map(|it| (it.mode(), it.uid(), it.gid())).unwrap();
    let ordinary = access(file.clone());
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    // Only root may give a file away.
    let _ = chown(&file, Some(65_534), Some(65_534));
    let before = access(file.clone());
    symlink(&file, &link).unwrap();
    Tensor::scalar(3_u8).save(&link)?;
    assert_eq!((Tensor::load(&file)?.item::<u8>()?, link.is_symlink(), access(file)), (3, true, before));

    Tensor::scalar(3_u8).save(folder.path("new.npy"))?;
    assert_eq!(access(folder.path("new.npy")), ordinary);
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_dangling_link_gets_its_target() -> Result<()> {
    use std::os::unix::fs::symlink;
    let folder = Folder::new();
    fs::create_dir(folder.path("runs")).unwrap();
    for (target, link) in
        [("runs/latest.npy", "x.npy"), ("7.npy", "runs/latest.npy"), ("loop.npy", "loop.npy")]
    {
        symlink(target, folder.path(link)).unwrap();
    }
    Tensor::scalar(3_u8).save(folder.path("x.npy"))?;
    assert_eq!(Tensor::load(folder.path("runs/7.npy"))?.item::<u8>()?, 3);
    assert_fails(Tensor::scalar(3_u8).save(folder.path("loop.npy")), ErrorKind::Io, "symbolic links");
    assert!(["x.npy", "runs/latest.npy", "loop.npy"].iter().all(|link| folder.path(link).is_symlink()));
    Ok(())
}
