package example

import (
	"fmt"
	"math/rand"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"
	"tcmu-mem.invalid/tcmumem"
)

func TestCommitsSurvivePowerCuts(t *testing.T) {
	disk := tcmumem.New(t, tcmumem.Size("256M"), tcmumem.FS("ext4"))
	var committed [][]byte
	for cycle := range uint64(50) {
		db, err := bolt.Open(disk.Mount()+"/db", 0o600, &bolt.Options{NoSync: os.Getenv("NOSYNC") != ""})
		require.NoError(t, err)
		require.NoError(t, db.View(func(tx *bolt.Tx) error {
			for _, key := range committed {
				require.NotNil(t, tx.Bucket(key), "the commit of %s is lost", key)
			}
			return nil
		}))
		require.NoError(t, disk.PowerCut(tcmumem.After(1+rand.Intn(40)), tcmumem.KeepRandom(cycle)))
		for i := 0; i < 10 && err == nil; i++ { // an error says that the power has gone
			key := fmt.Append(nil, cycle, i)
			if err = db.Update(func(tx *bolt.Tx) error { _, err := tx.CreateBucket(key); return err }); err == nil {
				committed = append(committed, key)
			}
		}
		db.Close()
		require.NoError(t, disk.PowerCycle())
	}
	require.NotEmpty(t, committed)
}
