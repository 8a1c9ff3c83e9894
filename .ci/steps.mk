# The steps of .ci/run. Each prints its output when it ends, but for a line with a +, which prints as it goes.
include Makefile

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: ci chromium servers test-with-triton test-on-servers

ci: lint test-with-triton test-on-servers

chromium:
ifeq ($(shell command -v chromium-headless-shell),)
	$(AS_ROOT) apt-get update -qq
	$(AS_ROOT) env DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --no-install-recommends chromium-headless-shell fonts-liberation >/dev/null
endif

servers:
	.ci/with-servers true

test-with-triton: $(READY) chromium
	+TEST_TRITON=$$(.ci/install-triton) && export TEST_TRITON && $(PYTEST) --numprocesses 4

# The tests that depend most on the database and the blob store again, on PostgreSQL and S3.
test-on-servers: $(READY) servers
	.ci/with-servers $(PYTEST) --numprocesses 2 tests/jobs tests/store tests/released/test_data.py \
		$(patsubst %,tests/api/test_%.py,jobs uploads artifacts releases) \
		tests/fetch/test_fetch.py::test_a_real_s3_gives_a_large_weight_file_in_parts
