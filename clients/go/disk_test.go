package tcmumem_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"tcmu-mem.invalid/tcmumem"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func has(disk *tcmumem.Disk, name string) bool {
	text, _ := os.ReadFile(filepath.Join(disk.Mount(), name))
	return string(text) == name
}

func write(t *testing.T, disk *tcmumem.Disk, name string) {
	must(t, os.WriteFile(filepath.Join(disk.Mount(), name), []byte(name), 0o600))
}

func TestParallelFoldersKeepWhatIsSynced(t *testing.T) {
	for _, via := range []string{"loop", "ublk"} {
		via := via
		t.Run(via, func(t *testing.T) {
			t.Parallel()
			disk := tcmumem.New(t, tcmumem.Size("64M"), tcmumem.FS("ext4"), tcmumem.Via(via))
			write(t, disk, via)
			syscall.Sync()
			must(t, disk.Snapshot("s"))
			must(t, os.Remove(filepath.Join(disk.Mount(), via)))
			must(t, disk.Rollback("s"))
			must(t, disk.PowerCycle(tcmumem.KeepRandom(1)))
			if !has(disk, via) || !has(disk.Clone(t, "s"), via) {
				t.Error("a synced file is lost")
			}
		})
	}
}

func TestFaultsStatisticsAndErrors(t *testing.T) {
	disk := tcmumem.New(t, tcmumem.Size("8M"))
	id, err := disk.AddFault("bad-sector", tcmumem.Flag("lba", 5000))
	must(t, err)
	if _, err := os.ReadFile(disk.Path()); err == nil {
		t.Error("a bad sector reads")
	}
	faults, _ := disk.Faults()
	stats, _ := disk.Stats()
	if faults[0].ID != id || faults[0].Hits == 0 || stats.Errors == 0 {
		t.Error(faults, stats)
	}
	var refused *tcmumem.Error
	if !errors.As(disk.Rollback("absent"), &refused) || refused.Kind != "not-found" {
		t.Error(refused)
	}
}

func TestCrashReturnsItsFailures(t *testing.T) {
	check := tcmumem.Flag("check", "[ ! -e $MNT/file ] || [ -s $MNT/file ]")
	if len(tcmumem.Crash(t, "echo data >$MNT/file", check, tcmumem.Flag("states", 10))) == 0 {
		t.Error("an empty file passes")
	}
}

func TestAKilledTestLeavesNothing(t *testing.T) {
	if folder := os.Getenv("KILLED_AT"); folder != "" {
		tcmumem.New(t, tcmumem.Size("64M"), tcmumem.FS("ext4"), tcmumem.Flag("mount-at", folder))
		t.Fatal(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	}
	folder := filepath.Join(t.TempDir(), "folder")
	child := exec.Command(os.Args[0], "-test.run=Killed")
	child.Env = append(child.Environ(), "KILLED_AT="+folder)
	if err := child.Run(); err == nil || err.Error() != "signal: killed" {
		t.Fatal(err)
	}
	for began := time.Now(); ; time.Sleep(time.Second / 2) {
		if _, err := os.Stat(folder); os.IsNotExist(err) {
			return
		}
		if time.Since(began) > 2*time.Minute {
			t.Fatal("the folder is left")
		}
	}
}
