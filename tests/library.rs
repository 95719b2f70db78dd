//! The library, as a test in another project would use it. These disks serve NBD, so they need no guest.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tcmu_mem::{Client, Disk, DiskSpec, ErrorKind, Result, Rule};

const PROGRAM: &str = env!("CARGO_BIN_EXE_tcmu-mem");
const HOLDER_VARIABLE: &str = "HOLD_A_DISK_IN";

fn client(folder: &Path) -> Client {
    let client = Client::in_folder(folder.join("instance"));
    client.unwrap().with_program(PROGRAM)
}

fn io(disk: &Disk, command: &str) -> bool {
    let mut qemu_io = Command::new("qemu-io");
    qemu_io.args(["-f", "raw", "-c", command, disk.path()]);
    qemu_io.output().unwrap().status.success()
}

#[test]
fn a_disk_has_faults_snapshots_and_clones_until_it_is_dropped() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (client, at) = (client(folder.path()), |name| folder.path().join(name));
    let spec = DiskSpec::new(1 << 20)
        .volatile_cache()
        .options("physical=4096")?;
    let disk = client.create(spec.listen(at("a.sock")))?;
    assert!(io(&disk, "write -P 1 0 4K"));
    disk.snapshot("ones")?;

    let rule = disk.add_fault(Rule::bad_sector(3))?;
    assert!(!io(&disk, "read 0 4K") && io(&disk, "read 4K 4K"));
    assert_eq!(disk.fault_hits(rule)?, 1);
    disk.clear_faults()?;
    disk.power_cut()?;
    assert!(!io(&disk, "read 0 4K"));
    disk.power_on()?;
    disk.resize(2 << 20)?;
    assert!(io(&disk, "write -P 2 0 2M"));

    let spec = DiskSpec::clone_of(&format!("{}@ones", disk.name()))?;
    let clone = client.create(spec.listen(at("b.sock")))?;
    disk.rollback("ones")?;
    assert!(io(&disk, "read -P 1 0 4K") && io(&clone, "read -P 1 0 4K"));

    assert_eq!(
        disk.snapshot("ones").unwrap_err().kind,
        ErrorKind::AlreadyExists
    );
    assert_eq!(disk.rollback("none").unwrap_err().kind, ErrorKind::NotFound);
    drop(disk);
    assert!(!at("a.sock").exists() && at("b.sock").exists());
    clone.remove()?;
    assert!(!at("b.sock").exists());
    Ok(())
}

#[test]
fn the_daemon_loads_an_image_and_a_refusal_keeps_its_kind() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (client, at) = (client(folder.path()), |name| folder.path().join(name));
    let load = || client.create(DiskSpec::from_image(at("image")).listen(at("a.sock")));
    assert_eq!(load().unwrap_err().kind, ErrorKind::NotFound);
    std::fs::write(at("raw"), [5; 8192])?;
    let mut convert = Command::new("qemu-img");
    convert
        .args(["convert", "-O", "qcow2"])
        .args([at("raw"), at("image")]);
    assert!(convert.status()?.success());
    assert!(io(&load()?, "read -P 5 0 8K"));

    let absent = client.with_program("no-such-tcmu-mem");
    let refused = absent.create(DiskSpec::new(1 << 20)).unwrap_err();
    assert!(refused.kind == ErrorKind::NotFound && refused.message.contains("PATH"));
    assert_eq!(
        "delay".parse::<Rule>().unwrap_err().kind,
        ErrorKind::Invalid
    );
    Ok(())
}

/// It runs itself as the process that is killed.
#[test]
fn a_disk_goes_when_its_process_is_killed() -> Result<()> {
    if let Some(folder) = std::env::var_os(HOLDER_VARIABLE) {
        let folder = Path::new(&folder);
        let _disk = client(folder).create(DiskSpec::new(1 << 20).listen(folder.join("a.sock")))?;
        println!("\nholding");
        return Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?);
    }
    let folder = tempfile::tempdir()?;
    let mut holder = Command::new(std::env::current_exe()?)
        .args(["--nocapture", "a_disk_goes_when_its_process_is_killed"])
        .env(HOLDER_VARIABLE, folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut said = BufReader::new(holder.stdout.take().unwrap()).lines();
    assert!(said.any(|line| line.unwrap() == "holding"));
    assert!(folder.path().join("a.sock").exists());
    holder.kill()?;
    holder.wait()?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while ["a.sock", "instance/control.sock"]
        .iter()
        .any(|socket| folder.path().join(socket).exists())
    {
        assert!(
            Instant::now() < deadline,
            "the disk or its daemon is still there"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

#[test]
fn a_disk_whose_name_is_reused_leaves_the_new_one_alone() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (client, spec) = (client(folder.path()), || {
        DiskSpec::new(1 << 20)
            .name("d")
            .listen(folder.path().join("d.sock"))
    });
    let old = client.create(spec())?;
    let mut delete = Command::new(PROGRAM);
    delete
        .args(["delete", "d"])
        .env("TCMU_MEM_DIR", folder.path().join("instance"));
    assert!(delete.status()?.success());
    let new = client.create(spec())?;
    assert_eq!(
        old.add_fault("error".parse()?).unwrap_err().kind,
        ErrorKind::NotFound
    );
    drop(old);
    assert!(io(&new, "write 0 4K"));
    Ok(())
}
