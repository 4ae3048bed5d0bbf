# Builds and installs the C library: make -C frontends/c install PREFIX=/usr/local
PREFIX ?= /usr/local
CARGO_TARGET_DIR ?= $(CURDIR)/../../target
CARGO_FLAGS ?=
PROFILE ?= release

BUILT = $(CARGO_TARGET_DIR)/$(patsubst dev,debug,$(PROFILE))
ROOT = $(DESTDIR)$(PREFIX)
SHARED = libstepwell.$(if $(filter Darwin,$(shell uname)),dylib,so)
VERSION = $(shell cargo pkgid | sed 's/.*[@\#]//')

.PHONY: build install

build:
	cargo build --profile $(PROFILE) --package stepwell-c $(CARGO_FLAGS)

install: build
	install -d "$(ROOT)/include" "$(ROOT)/lib/pkgconfig" "$(ROOT)/lib/cmake/Stepwell"
	install -m 644 include/stepwell.h "$(ROOT)/include"
	install -m 644 "$(BUILT)/libstepwell.a" "$(BUILT)/$(SHARED)" "$(ROOT)/lib"
	install -m 644 package/StepwellConfig.cmake "$(ROOT)/lib/cmake/Stepwell"
	sed 's/@VERSION@/$(VERSION)/' package/stepwell.pc.in > "$(ROOT)/lib/pkgconfig/stepwell.pc"
	sed 's/@VERSION@/$(VERSION)/' package/StepwellConfigVersion.cmake.in \
		> "$(ROOT)/lib/cmake/Stepwell/StepwellConfigVersion.cmake"
