# Writes the answers that test_robust_against_r.py compares with, for the rows of policies.csv.
# Run from the repository's root: Rscript tests/reference/r/make_robust_answers.R
# Needs car, sandwich and jsonlite.

library(splines)
invisible(Sys.setlocale("LC_COLLATE", "C"))
policies <- read.csv("tests/reference/r/policies.csv", na.strings = "", stringsAsFactors = TRUE)

make_case <- function(formula, family, bigglm_arguments, weights = NULL, freq = FALSE, types = 1:3) {
  d <- policies[if (freq) rep(seq_len(nrow(policies)), policies$freq) else TRUE, ]
  d$prior <- if (is.null(weights)) 1 else d[[weights]]
  # sandwich would count rows of zero weight in n and in the number of clusters.
  d <- d[complete.cases(d[c(all.vars(as.formula(formula)), "prior")]) & d$prior > 0, ]
  d <- droplevels(d)
  fit <- function(start) do.call(glm, list(as.formula(formula), family, d, d$prior, start = start))
  m <- fit(NULL)
  # Restarts converge fully, where a smaller epsilon would also hide aliasing.
  for (restart in 1:25) m <- fit(replace(coef(m), is.na(coef(m)), 0))
  compute_robust <- function(cov) list(arguments = list(cov = cov), v = sandwich::vcovHC(m, cov))
  compute_clustered <- function(cluster, cov = "HC1") {
    list(arguments = list(cov = cov, cluster = cluster), v = sandwich::vcovCL(m, d[cluster], cov))
  }
  covariances <- c(lapply(paste0("HC", 0:3), compute_robust),
             list(compute_clustered("age"), compute_clustered("age", "HC0"), compute_clustered(c("zone", "trials"))))
  # The variances, and one combination that all the covariances enter.
  covariances <- lapply(covariances, function(covariance) {
    list(arguments = covariance$arguments, variances = unname(diag(covariance$v)), total = sum(covariance$v))
  })
  test <- if (family$family %in% c("poisson", "binomial")) "LR" else "F"
  compute_anova <- function(type) {
    if (type == 1) {
      rows <- anova(m, test = if (test == "F") "F" else "Chisq")[-1, ]
      return(cbind(rows$Df, rows$Deviance, rows[[ncol(rows)]]))
    }
    rows <- car::Anova(m, type = type, test.statistic = test, singular.ok = TRUE)
    rows <- rows[rownames(rows) != "Residuals", ]
    cbind(rows$Df, rows[[1]], rows[[ncol(rows)]])
  }
  list(
    arguments = c(list(formula = formula), bigglm_arguments, weights = weights, freq_weights = if (freq) "freq"),
    covariances = covariances, anova = lapply(setNames(nm = types), compute_anova)
  )
}

cases <- list(
  poisson = make_case("count ~ a + b * x + bs(age, df = 4) + offset(log(exposure))", poisson(),
                 list(family = "poisson")),
  frequencies = make_case("count ~ a * flag + x", quasipoisson(), list(family = "quasipoisson"), "w",
                     freq = TRUE),
  trials = make_case("cbind(wins, trials - wins) ~ b * flag + x", binomial("cloglog"),
                list(family = "binomial", link = "cloglog"), "w"),
  no_intercept = make_case("hit ~ 0 + x + z + age", binomial("probit"),
                      list(family = "binomial", link = "probit")),
  zero_weights = make_case("cost ~ b + x * z", Gamma("log"), list(family = "gamma", link = "log"), "w0"),
  missing = make_case("y_na ~ b_na + x_na * z", gaussian(), list(), "w_na"),
  aliased = make_case("count ~ a + altitude + x", poisson(), list(family = "poisson"), types = 1)
)
answers <- list(r = R.version.string, cases = cases)
jsonlite::write_json(answers, "tests/reference/r/robust_answers.json", digits = I(10), auto_unbox = TRUE, na = "null")
