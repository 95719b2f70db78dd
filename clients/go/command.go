package tcmumem

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
)

const program = "tcmu-mem"

// Error is a refusal of the tcmu-mem command.
type Error struct {
	// Kind is for programs, as in "in-use" or "permission-denied".
	Kind string `json:"kind"`
	// Message names the cause and the remedy.
	Message string `json:"message"`
}

func (e *Error) Error() string { return program + ": " + e.Message }

// refusal turns a command's failure and its standard error into an *Error.
func refusal(err error, said []byte) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, exec.ErrNotFound) {
		return &Error{"not-found", "there is no program 'tcmu-mem'; install it, and put it on PATH"}
	}
	said = bytes.TrimSpace(said)
	var refused Error
	if json.Unmarshal(said[bytes.LastIndexByte(said, '\n')+1:], &refused) == nil && refused.Kind != "" {
		return &refused
	}
	return &Error{"system", strings.TrimSpace(fmt.Sprintf("%s (%v)", said, err))}
}

func command(name string, options []Option, arguments ...string) (cmd *exec.Cmd, said *bytes.Buffer) {
	words := append(strings.Fields(name), "--json")
	for _, option := range options {
		words = append(words, option.flags...)
	}
	cmd, said = exec.Command(program, append(append(words, "--"), arguments...)...), new(bytes.Buffer)
	cmd.Stderr = said
	return cmd, said
}

// ask runs a command, logs its warnings, and reads its JSON into reply unless that is nil.
func (d *Disk) ask(reply any, name string, options []Option, arguments ...string) error {
	cmd, said := command(name, options, append([]string{d.name}, arguments...)...)
	shown, err := cmd.Output()
	if err != nil {
		return refusal(err, said.Bytes())
	}
	if said.Len() > 0 {
		d.t.Log(said)
	}
	if reply == nil {
		return nil
	}
	return json.Unmarshal(shown, reply)
}
