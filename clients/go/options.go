package tcmumem

import "fmt"

// An Option is a flag of the tcmu-mem command that a call runs.
type Option struct {
	flags []string
	// A clone gets it too.
	inherited bool
	skip      bool
}

// Flag is any flag with a value, as in Flag("physical", 4096) or Flag("lba", "100-199").
func Flag(name string, value any) Option {
	inherited := name == "fs" || name == "mount-options" || name == "via"
	return Option{flags: []string{fmt.Sprintf("--%s=%v", name, value)}, inherited: inherited}
}

// Switch is any flag without a value, as in Switch("rotational").
func Switch(name string) Option { return Option{flags: []string{"--" + name}} }

// Size is a new disk's capacity, as in "1G". It takes memory only for what is written.
func Size(size string) Option { return Flag("size", size) }

// FS gives a new disk a filesystem at [Disk.Mount]: "ext4", "xfs" or "btrfs".
func FS(name string) Option { return Flag("fs", name) }

// From loads an image into a new disk.
func From(file string) Option { return Flag("from", file) }

// Via is a new disk's transport: "loop", "iscsi", "ublk" or "nbd".
func Via(transport string) Option { return Flag("via", transport) }

// SkipIfUnavailable makes [New] skip the test, and not fail it, if the disk needs root or a missing module.
func SkipIfUnavailable() Option { return Option{skip: true} }

// KeepRandom makes a power cut keep or lose each unflushed block, as the seed decides.
func KeepRandom(seed uint64) Option {
	return Option{flags: []string{"--keep=random", fmt.Sprint("--seed=", seed)}}
}

// After puts a power cut off until the Nth write or flush from now, or has a fault rule let N commands pass.
func After(n int) Option { return Flag("after", n) }

// Kill makes a power cycle end the other processes that use the folder, after the cut.
func Kill() Option { return Switch("kill") }
