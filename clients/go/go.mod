module tcmu-mem.invalid/tcmumem

go 1.19
