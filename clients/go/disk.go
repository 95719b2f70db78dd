// Package tcmumem gives tests disks in RAM that fail and lose power on demand.
//
//	disk := tcmumem.New(t, tcmumem.Size("1G"), tcmumem.FS("ext4"))
//	writeAndCommit(t, disk.Mount())
//	err := disk.PowerCycle()
//
// It runs the tcmu-mem program, which must be on PATH. Without root, use go test -exec 'tcmu-mem vm --'.
package tcmumem

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
)

// It ends at a line, or when the test's process has gone.
const hold = `printf '%s\0' "$DISK_NAME" "$DISKS" "${MNT-}"; read -r line || true`

// Disk lasts until its test ends, however that ends.
type Disk struct {
	t           testing.TB
	name, mount string
	paths       []string
	inherited   []Option
	release     func() error
	once        sync.Once
}

// New makes a disk, or fails the test with the cause and the remedy. The options are flags of tcmu-mem create.
func New(t testing.TB, options ...Option) *Disk {
	t.Helper()
	disk, skips := &Disk{t: t}, false
	for _, option := range options {
		skips = skips || option.skip
		if option.inherited {
			disk.inherited = append(disk.inherited, option)
		}
	}
	var refused *Error
	err := disk.start(options)
	if skips && errors.As(err, &refused) && (refused.Kind == "permission-denied" || refused.Kind == "unsupported") {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := disk.Close(); err != nil {
			t.Error(err)
		}
	})
	return disk
}

func (d *Disk) start(options []Option) error {
	run, said := command("run", options, "/bin/sh", "-c", hold)
	run.Env = append(run.Environ(), "MNT=")
	input, err := run.StdinPipe()
	if err != nil {
		return err
	}
	output, err := run.StdoutPipe()
	if err != nil {
		return err
	}
	if err := run.Start(); err != nil {
		return refusal(err, nil)
	}
	d.release = func() error {
		// If it has ended already, its status says why.
		_, _ = io.WriteString(input, "\n")
		err := run.Wait()
		if err == nil && said.Len() > 0 {
			d.t.Log(said)
		}
		return refusal(err, said.Bytes())
	}
	var fields [3]string
	reader := bufio.NewReader(output)
	for index := range fields {
		field, err := reader.ReadString(0)
		if err != nil {
			if refused := d.release(); refused != nil {
				return refused
			}
			return err
		}
		fields[index] = strings.TrimSuffix(field, "\x00")
	}
	d.name, d.paths, d.mount = fields[0], strings.Fields(fields[1]), fields[2]
	return nil
}

// Close unmounts and removes the disk before its test ends.
func (d *Disk) Close() (err error) {
	d.once.Do(func() { err = d.release() })
	return err
}

// Name is what the tcmu-mem command knows it by.
func (d *Disk) Name() string { return d.name }

// Paths has the device or URL of each path.
func (d *Disk) Paths() []string { return append([]string(nil), d.paths...) }

// Path is its first device, or its URL.
func (d *Disk) Path() string {
	d.t.Helper()
	if len(d.paths) == 0 {
		d.t.Fatal("the disk was made with no path")
	}
	return d.paths[0]
}

// Mount is the folder that its filesystem is mounted at.
func (d *Disk) Mount() string {
	d.t.Helper()
	if d.mount == "" {
		d.t.Fatal(`the disk has no filesystem; make it with tcmumem.FS("ext4")`)
	}
	return d.mount
}

// Snapshot freezes what has reached the disk. What the page cache still holds is not in it.
func (d *Disk) Snapshot(tag string) error { return d.ask(nil, "snapshot", nil, tag) }

// Rollback returns to a snapshot. Its folder, which must be idle, is mounted again.
func (d *Disk) Rollback(tag string) error { return d.ask(nil, "rollback", nil, tag) }

// Clone makes a disk that shares the memory of a snapshot, or with no tag of the disk as it is.
func (d *Disk) Clone(t testing.TB, tag string, options ...Option) *Disk {
	t.Helper()
	all := []Option{Flag("clone", strings.TrimSuffix(d.name+"@"+tag, "@"))}
	given := map[string]bool{}
	for _, option := range options {
		given[option.name()] = true
	}
	for _, option := range d.inherited {
		if !given[option.name()] {
			all = append(all, option)
		}
	}
	return New(t, append(all, options...)...)
}

func (o Option) name() string {
	name, _, _ := strings.Cut(strings.Join(o.flags, " "), "=")
	return name
}

// Resize grows the disk, but not its filesystem.
func (d *Disk) Resize(size string) error { return d.ask(nil, "resize", nil, size) }

// Save writes an image, in the format that the file's name says.
func (d *Disk) Save(file string) error { return d.ask(nil, "save", nil, file) }

// PowerCut loses what was not flushed, and leaves the disk off. It takes [KeepRandom] and [After].
func (d *Disk) PowerCut(options ...Option) error { return d.ask(nil, "power-cut", options) }

// PowerOn brings back a disk that is not mounted. For one with a folder, use [Disk.PowerCycle].
func (d *Disk) PowerOn() error { return d.ask(nil, "power-on", nil) }

// PowerCycle cuts the power unless it is off, unmounts, powers on and mounts at the same place.
// It refuses a folder that is in use. It takes [KeepRandom] and [Kill].
func (d *Disk) PowerCycle(options ...Option) error { return d.PowerCycleWith(nil, options...) }

// PowerCycleWith is [Disk.PowerCycle] for this disk and others, which lose their power at one instant.
func (d *Disk) PowerCycleWith(others []*Disk, options ...Option) error {
	var names []string
	for _, other := range others {
		names = append(names, other.name)
	}
	return d.ask(nil, "power-cycle", options, names...)
}

// Throttle changes its speed, as in Throttle(Flag("like", "hdd")) or Throttle(Switch("off")).
func (d *Disk) Throttle(options ...Option) error { return d.ask(nil, "throttle", options) }

// Fault is a fault rule.
type Fault struct {
	ID   uint64 `json:"id"`
	Rule string `json:"rule"`
	// Seen counts the commands that it has matched, and Hits those that it has struck.
	Seen uint64 `json:"seen"`
	Hits uint64 `json:"hits"`
}

// AddFault adds a rule, as in AddFault("error", Flag("on", "write")), and returns its id.
func (d *Disk) AddFault(kind string, options ...Option) (id uint64, err error) {
	err = d.ask(&id, "fault add", options, kind)
	return id, err
}

// Faults lists its rules.
func (d *Disk) Faults() (faults []Fault, err error) {
	err = d.ask(&faults, "fault list", nil)
	return faults, err
}

// ClearFault removes one rule.
func (d *Disk) ClearFault(id uint64) error { return d.ask(nil, "fault clear", nil, fmt.Sprint(id)) }

// ClearFaults removes every rule.
func (d *Disk) ClearFaults() error { return d.ask(nil, "fault clear", nil) }

// Stats counts what the disk has done since the daemon started.
type Stats struct {
	Reads        uint64 `json:"reads"`
	Writes       uint64 `json:"writes"`
	Discards     uint64 `json:"discards"`
	Flushes      uint64 `json:"flushes"`
	BytesRead    uint64 `json:"bytes_read"`
	BytesWritten uint64 `json:"bytes_written"`
	Errors       uint64 `json:"errors"`
	// Used is the memory that the disk refers to, in bytes.
	Used uint64 `json:"used"`
}

// Stats returns its counts.
func (d *Disk) Stats() (Stats, error) {
	var one [1]Stats
	err := d.ask(&one, "stats", nil)
	return one[0], err
}
