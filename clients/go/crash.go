package tcmumem

import (
	"encoding/json"
	"testing"
)

// Failure is an entry of "failures" in tcmu-mem crash --json.
type Failure map[string]any

// Crash records a shell command, checks the states that a power cut could have left, and returns those that
// failed. The options are flags of tcmu-mem crash, as in Flag("check", "test -s $MNT/file").
// If nothing could be tested, it fails the test.
func Crash(t testing.TB, run string, options ...Option) []Failure {
	t.Helper()
	cmd, said := command("crash", append([]Option{Flag("run", run)}, options...))
	shown, err := cmd.Output()
	var report struct{ Failures []Failure }
	if err != nil && (json.Unmarshal(shown, &report) != nil || len(report.Failures) == 0) {
		t.Fatal(refusal(err, said.Bytes()))
	}
	if said.Len() > 0 {
		t.Log(said)
	}
	return report.Failures
}
